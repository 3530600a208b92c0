"""What is known of a tensor of codes that has the channels last. onnxruntime saves few shapes."""

from typing import NamedTuple

import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, is_op
from qonnx_runtime._backends.rewrites.substitute import is_kernel

_DEPTH = "qonnx_depth"
_SAME_CHANNELS = (
    "Table",
    "IntegerMaxPool",
    "IntegerAveragePool",
    "IntegerGlobalAveragePool",
    "NhwcMaxPool",
    "QLinearSigmoid",
    "QLinearLeakyRelu",
)
# The places of the operands that are broadcast against each other.
_BROADCAST = {
    "IntegerAdd": (0, 1),
    "IntegerMul": (0, 1),
    "IntegerMulAdd": (0, 1, 2),
    "IntegerAddMul": (0, 1, 2),
    "QLinearAdd": (0, 3),
    "QLinearMul": (0, 3),
}


class Depth(NamedTuple):
    rank: int
    channels: int


def depth_of(value: ir.Value | None) -> Depth | None:
    """As `note_depth` found it."""
    return None if value is None else value.meta.get(_DEPTH)


def set_depth(value: ir.Value, depth: Depth | None) -> None:
    value.meta[_DEPTH] = depth


def note_depth(node: ir.Node) -> None:
    """To be called on each node in order, since it builds on the inputs' depths."""
    if node.outputs and depth_of(node.outputs[0]) is None:
        set_depth(node.outputs[0], _result_depth(node))


def _result_depth(node: ir.Node) -> Depth | None:
    is_stock = node.op_type == "QLinearConv" and node.attributes.get_int("channels_last")
    if is_stock or is_kernel(node, "IntegerConv"):
        weights = constant(node.inputs[3 if is_stock else 1])
        return None if weights is None else Depth(weights.ndim, len(weights))
    if node.op_type in _BROADCAST:
        depths = [depth_of(node.inputs[place]) for place in _BROADCAST[node.op_type]]
        known = [depth for depth in depths if depth]
        return (
            max(known) if len(known) == len(depths) and len({d.rank for d in known}) == 1 else None
        )
    is_pool = node.op_type.endswith("AveragePool") and node.attributes.get_int("channels_last")
    if is_pool or node.op_type in _SAME_CHANNELS:
        return depth_of(first_input(node))
    if is_op(node, "Slice") and (depth := depth_of(node.inputs[0])) and len(node.inputs) > 3:
        axes = constant(node.inputs[3])
        return depth if axes is not None and (axes % depth.rank < depth.rank - 1).all() else None
    if is_op(node, "Resize") and (depth := depth_of(node.inputs[0])) and len(node.inputs) == 3:
        scales = constant(node.inputs[2])
        return depth if scales is not None and scales[depth.rank - 1 :].tolist() == [1] else None
    return None
