"""Remember what a model's inputs look like, without keeping any of the user's data."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from qonnx_core.errors import QonnxError

_ATTRIBUTE = "_qonnx_inputs"
_TENSOR = "qonnx tensor"
# The arguments from which a model computes its loss, as transformers names them.
TARGETS = ("labels", "start_positions", "end_positions", "next_sentence_label")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def remember_inputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A forward pre-hook."""
    known = Tensor | bool | int | float | str | None
    if all(isinstance(leaf, known) for leaf in tree_leaves((args, kwargs))):
        vars(model)[_ATTRIBUTE] = tree_map_only(Tensor, _describe, (args, kwargs))


def remembered_inputs(model: nn.Module) -> Any:
    """As plain data."""
    return vars(model).get(_ATTRIBUTE)


def restore_inputs(model: nn.Module, described: Any) -> None:
    if described is not None:
        vars(model)[_ATTRIBUTE] = tuple(described[0]), described[1]


def example_inputs(model: nn.Module) -> Arguments:
    """Seeded inputs of the shape that the model says it takes."""
    generator = torch.Generator().manual_seed(0)
    if (described := vars(model).get(_ATTRIBUTE)) is not None:
        return tree_map(
            lambda leaf: _draw(leaf, generator) if _is_description(leaf) else leaf,
            described,
            is_leaf=_is_description,
        )
    # Lightning, transformers and timm, in that order.
    for name in ("example_input_array", "dummy_inputs"):
        if isinstance(example := getattr(model, name, None), Mapping):
            return (), dict(example)
        if example is not None:
            return example if isinstance(example, tuple) else (example,), {}
    config = getattr(model, "pretrained_cfg", None)
    if isinstance(config, Mapping) and config.get("input_size"):
        return (torch.randn(2, *config["input_size"], generator=generator),), {}
    raise QonnxError(
        f"{type(model).__name__} does not say what its inputs are. Pass an example of them, as in "
        "export_quantized(model, (x,), 'model.onnx')."
    )


def _describe(x: Tensor) -> dict[str, Any]:
    finite = x[x.isfinite()].double()
    bounds = [float(bound) for bound in finite.aminmax()] if finite.numel() else [0.0, 0.0]
    return {_TENSOR: list(x.shape), "dtype": str(x.dtype)[6:], "bounds": bounds}


def _is_description(node: Any) -> bool:
    return isinstance(node, dict) and _TENSOR in node


def _draw(description: dict[str, Any], generator: torch.Generator) -> Tensor:
    shape, (low, high) = description[_TENSOR], description["bounds"]
    dtype = getattr(torch, description["dtype"])
    if dtype.is_floating_point:
        return (low + (high - low) * torch.rand(shape, generator=generator)).to(dtype)
    return torch.randint(int(low), int(high) + 1, shape, generator=generator).to(dtype)
