"""Keep the channels last across the few float steps between integer layers.

A layer with a float result gives planes, as ONNX has it, and the next one wants pixels again.
"""

import onnx_ir as ir

from qonnx_core.graph.edits import constant, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.windows import to_last, transposed_from
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.forms import matches

_PIXELS = ir.AttrInt64("channels_last", 1)


def keep_channels_last(graph: ir.Graph, _: Backend) -> None:
    for node in graph:
        if not (rank := _rank_of_planes(node)):
            continue
        chain, values = Chain(node.outputs[0]), [node.outputs[0]]
        while _ignores_layout(chain):
            chain.advance()
            values.append(chain.value)
        if (step := chain.next) is None or step.outputs[0].is_graph_output():
            continue
        if transposed_from(step.outputs[0], to_last(rank)):
            replace(step.outputs[0], chain.value)
        elif _converts_planes(step, "ReorderInput"):
            step.attributes.add(_PIXELS)
        else:
            continue
        for value in values:
            value.shape = None
        if node.op_type == "ReorderOutput":
            node.attributes.add(_PIXELS)
        else:
            node.op_type = "IntegerConvToFloatPixels"


def _rank_of_planes(node: ir.Node) -> int:
    """0 unless the node gives floats as planes, and could give them as pixels."""
    if matches(node, "IntegerConvToFloat") and (weights := constant(node.inputs[1])) is not None:
        return weights.ndim
    return 4 if _converts_planes(node, "ReorderOutput") else 0


def _converts_planes(node: ir.Node, op_type: str) -> bool:
    """To or from the layout of onnxruntime's float convolutions."""
    return matches(node, op_type) and not node.attributes.get_int("channels_last")


def _ignores_layout(chain: Chain) -> bool:
    """Whether each next result depends on one value, with the same bits wherever that stands."""
    if (node := chain.is_at("Relu", "Clip", "QuantizeLinear", "Add", "Sub", "Mul", "Div")) is None:
        return bool(chain.is_at("HardSwish", "HardSigmoid", "Table"))
    numbers = (constant(x) for x in node.inputs if x is not None and x is not chain.value)
    return all(array is not None and array.ndim == 0 for array in numbers)
