"""Capture leans on private names of PyTorch's, so a release that we have not tested is checked."""

import ast
import pkgutil
from collections.abc import Iterator
from pathlib import Path

import torch

from qonnx_core.errors import warn
from qonnx_core.text import listed

NEWEST_TESTED = 2, 16

# Those that the source reaches through an object, and so does not spell out.
_OF_OBJECTS = (
    "torch.ops.aten.relu.default._can_decompose",
    "torch.ops.aten.relu.default._op_dk",
    "torch.ops.aten.relu.default._overloadname",
    "torch.ops.aten.relu.default._schema",
    "torch.ops.aten.relu._qualified_op_name",
    "torch.fx.experimental.symbolic_shapes.ShapeEnv.create_unbacked_symint",
    "torch.fx.experimental.symbolic_shapes.ShapeEnv.evaluate_sym_node",
    "torch.fx.experimental.symbolic_shapes.ShapeEnv.ignore_fresh_unbacked_symbols",
    "torch.onnx._internal.exporter._core.export",
    "torch.onnx._internal.exporter._decomp.create_onnx_friendly_decomposition_table",
    "torch.onnx._internal.exporter._decomp.get_onnx_implemented_overloads",
    "torch.onnx._internal.exporter._fx_passes.decompose_with_registry",
)


def warn_if_untested() -> None:
    major, minor = map(int, torch.__version__.split(".")[:2])
    if (major, minor) <= NEWEST_TESTED:
        return
    if missing := missing_names():
        outlook = f"It lacks {listed(missing)}, so expect errors."
    else:
        outlook = "It has the private names that we use, and export still checks each file."
    tested = "{}.{}".format(*NEWEST_TESTED)
    warn(
        f"qonnx-toolchain is tested with PyTorch up to {tested}, and this is {torch.__version__}. "
        f"{outlook} On an error, upgrade qonnx-toolchain, or run: pip install 'torch=={tested}.*'"
    )


def missing_names() -> list[str]:
    sources = Path(__file__).parents[1].rglob("*.py")
    names = {name for path in sources for name in _names_in(ast.parse(path.read_bytes()))}
    return [name for name in sorted({*names, *_OF_OBJECTS}) if not _exists(name)]


def _names_in(source: ast.Module) -> Iterator[str]:
    """All that it imports from torch, and each private name that it reaches from `torch`."""
    for node in ast.walk(source):
        if isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == "torch":
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            parts = ast.unparse(node).split(".")
            is_path = parts[0] == "torch" and all(map(str.isidentifier, parts))
            if is_path and any(part.startswith("_") for part in parts):
                yield ".".join(parts)


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True
