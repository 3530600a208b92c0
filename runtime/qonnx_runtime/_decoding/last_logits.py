"""Let a decoder compute its logits for the last tokens alone. In a prompt they cost the most."""

import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_runtime._backends.inference.sizes import sizes_of

FIRST_KEPT = "qonnx_first_kept"
# Each row of their result depends on one row of their input.
_BY_ROW = (
    *("BlockLinear", "GroupedLinear", "Linear", "Normalize", "NormalizeToCodes", "ScaledCodes"),
    *("MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"),
)
_TO_THE_END = 2**63 - 1


def keep_last_logits(graph: ir.Graph) -> None:
    """The first output then starts at the position that a new input gives."""
    x, reader = graph.outputs[0], None
    while (node := x.producer()) is not None and _is_by_row(node):
        if reader is not None and (x.is_graph_output() or set(x.consumers()) != {reader}):
            break
        x.shape, x, reader = None, first_input(node), node
    if reader is not None:
        graph.inputs.append(first := ir.val(FIRST_KEPT, ir.DataType.INT64, [1]))
        last = Builder(reader, FIRST_KEPT).op("Slice", x, first, [_TO_THE_END], [1])
        for place in [place for place, value in enumerate(reader.inputs) if value is x]:
            reader.replace_input_with(place, last)


def _is_by_row(node: ir.Node) -> bool:
    if len(node.outputs) > 1 or not (node.op_type in _BY_ROW or has_trait(node, Trait.POINTWISE)):
        return False
    x = first_input(node)
    others = [constant(each) for each in node.inputs if each is not None and each is not x]
    most_axes = 3 if node.op_type == "MatMulNBits" else 2 if node.op_type in _BY_ROW else 1
    is_plain = all(each is not None and each.ndim <= most_axes for each in others)
    return is_plain and len(sizes_of(x) or ()) == 3
