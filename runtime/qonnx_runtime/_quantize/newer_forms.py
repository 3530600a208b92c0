"""Write the forms of newer opsets so that onnxruntime's optimizer takes them on codes too."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, is_op, operand


def to_older_forms(graph: ir.Graph) -> None:
    for node in list(graph):
        get = node.attributes
        if is_op(node, "AveragePool") and set(get.get_ints("dilations", [1])) != {1}:
            # Between a DQ and a Q it would be fused, and then refused. The fusion stops at a Sum.
            node.replace_input_with(
                0, Builder(node, str(node.name)).node("input", "Sum", node.inputs)
            )
        elif is_op(node, "Pad") and operand(node, 3) is not None:
            _pad_every_axis(node)
        elif is_op(node, "Resize") and "axes" in get and _is_stretched(node):
            _resize_every_axis(node)


def _is_stretched(resize: ir.Node) -> bool:
    get = resize.attributes.get_string
    crops = get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return get("keep_aspect_ratio_policy", "stretch") == "stretch" and not crops


def _resize_every_axis(node: ir.Node) -> None:
    """To put the channels last, it reorders the scales as if there were one for each axis."""
    builder = Builder(node, str(node.name))
    axes = builder.constant("axes", np.array(node.attributes.pop("axes").as_ints(), np.int64))
    neutral, place = builder.node("Shape", "Shape", node.inputs[:1]), 3
    if operand(node, 3) is None or np.size(constant(node.inputs[3])) == 0:  # type: ignore[arg-type]
        rank, place = builder.node("rank", "Shape", [neutral]), 2
        neutral = builder.node("ones", "Expand", [builder.constant("one", np.float32(1)), rank])
    inputs = [neutral, axes, node.inputs[place]]
    node.replace_input_with(place, builder.node("every_axis", "ScatterElements", inputs))


def _pad_every_axis(node: ir.Node) -> None:
    op = Builder(node, str(node.name)).op
    rank, sides = op("Shape", op("Shape", node.inputs[0])), op("Reshape", node.inputs[1], [2, -1])
    zeros = op("Expand", [0], op("Concat", [2], rank, axis=0))
    pads = op("ScatterElements", zeros, op("Expand", node.inputs[3], [2, 1]), sides, axis=1)
    node.replace_input_with(1, op("Reshape", pads, [-1]))
    node.resize_inputs(3)
