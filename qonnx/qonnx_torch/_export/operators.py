"""Groups of ONNX operators that several passes care about."""

import onnx_ir as ir

from qonnx_runtime._graph import first_input, is_op, operand, scalar

_MOVES = (
    *("MaxPool", "Reshape", "Flatten", "Transpose"),
    *("Squeeze", "Unsqueeze", "Slice", "DepthToSpace"),
)
# onnxruntime moves Q and DQ nodes across these by itself, or drops them.
TRANSPARENT = (*_MOVES, "Relu", "Expand", "Gather", "Identity")


def moves_codes(node: ir.Node) -> bool:
    """Whether onnxruntime runs `node` on codes when the same grid stands on all sides."""
    if is_op(node, "Resize"):
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return is_op(node, *_MOVES, "Concat", "Split")


def carried_inputs(node: ir.Node | None) -> list[ir.Value]:
    """The inputs from which `node` takes each value of its results, unless that value is zero."""
    if node is None:
        return []
    if is_op(node, "Concat"):
        return [value for value in node.inputs if value is not None]
    pads = is_op(node, "Pad") and (operand(node, 2) is None or scalar(node.inputs[2]) == 0)
    if pads or moves_codes(node) or is_op(node, *TRANSPARENT, "Tile", "ReduceMax", "SpaceToDepth"):
        return [first_input(node)]
    return []
