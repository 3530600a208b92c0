"""Name the graph's parts after the model's."""

import re
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.graph.names import Names
from qonnx_core.lowering import placeholders
from qonnx_torch._export.capture.axes import Axis, with_totals
from qonnx_torch._export.capture.program import Capture, module_of
from qonnx_torch._export.capture.reference import Reference
from qonnx_torch._export.record.trials import OPEN_SHAPE


def name_interface(
    reference: Reference, input_names: Sequence[str] | None, output_names: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    """The names of the file's inputs and of its outputs."""
    inputs = _filled_in("input_names", input_names, reference.inputs.names)
    defaults = [f"{name}_output" if name in inputs else name for name in reference.outputs]
    outputs = _filled_in("output_names", output_names, defaults)
    if twice := [name for name, count in Counter(inputs + outputs).items() if count > 1]:
        raise QonnxError(f"Two inputs or outputs are named '{twice[0]}'. Rename one.")
    return inputs, outputs


def _filled_in(option: str, given: Sequence[str] | None, default: Sequence[str]) -> list[str]:
    """The user's names for the first inputs or outputs, and the default ones for the rest."""
    if given is None:
        return list(default)
    if isinstance(given, str) or not all(isinstance(name, str) and name for name in given):
        raise QonnxError(f"Expected {option} to be a list of names, but got {given!r}.")
    if len(given) > len(default):
        raise QonnxError(f"Expected at most {len(default)} {option}, but got {list(given)}.")
    return [*given, *default[len(given) :]]


def name_constants(graph: ir.Graph, capture: Capture) -> None:
    taken = Names()
    for node, tensor in capture.constants.items():
        name = capture.constant_names.get(tensor.data_ptr())
        if name and node.name in graph.initializers:
            graph.initializers[node.name].meta["model_name"] = taken.unique(name)


def name_axes(graph: ir.Graph, axes: Sequence[Axis]) -> None:
    names: dict[str, str] = {}
    for axis in with_totals(axes):
        for index, number in axis.dimensions:
            shape = graph.inputs[index].shape
            assert shape is not None
            names.setdefault(str(shape[number]), axis.name)

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int) or size.value is None:
            return size if isinstance(size, int) else None
        return names.get(size.value) or re.sub(r"\w+", lambda m: names.get(m[0], m[0]), size.value)

    for value in (*graph.inputs, *(v for node in graph.all_nodes() for v in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([renamed(size) for size in value.shape])


def forget_open_shapes(graph: ir.Graph) -> None:
    """onnxruntime trusts the shapes in a file, and shares memory between tensors of one shape."""
    is_open: set[ir.Value] = set()
    for node in graph:
        source = node.meta.get("node")
        is_known_open = source is not None and OPEN_SHAPE in source.meta
        if is_known_open or is_open.intersection(node.inputs):
            for value in node.outputs:
                is_open.add(value)
                if value.shape is not None:
                    fixed = (
                        n if isinstance(n, int) and not is_known_open else None for n in value.shape
                    )
                    value.shape = ir.Shape(list(fixed))


def name_nodes(graph: ir.Graph, names: Names) -> None:
    for node in graph:
        if node.domain != placeholders.DOMAIN:
            source = node.meta.get("node")
            node.name = names.unique(module_of(source) if source else "", node.op_type)
        for index, value in enumerate(node.outputs):
            if value.name:
                value.name = f"{node.name}.output{index or ''}"
    for value in list(graph.initializers.values()):
        if name := value.meta.get("model_name"):
            value.name = f"model.{name}"
