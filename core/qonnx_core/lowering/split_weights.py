"""Run a Conv in integers although its weight's zero points differ between channels.

onnxruntime takes one zero point, around which such a weight needs 9 bits. So each value is stored
as two halves, and the input has each row twice. torch.ao's default QAT gives such a weight
whenever all values of one channel share a sign.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.scheme.grid import Grid


def as_split_weight(layer: FoldedLayer) -> IntegerWeight | None:
    node, quantizer = layer.node, layer.quantized_weight
    assert quantizer is not None
    attributes = node.attributes
    if node.op_type != "Conv" or attributes.get_ints("dilations", [1])[0] != 1:
        return None
    if attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return None
    return IntegerWeight.as_split_weight(quantizer, layer.gain)


def double_rows(layer: FoldedLayer, grid: Grid) -> None:
    """`grid` is that of the input."""
    node = layer.node
    assert layer.quantized_weight is not None
    builder, axes = Builder(node, f"{node.name}.rows"), layer.quantized_weight.codes.ndim - 2
    factors = np.array([2] + [1] * (axes - 1))
    scales = builder.constant("scales", np.array([1, 1, *factors], np.float32))
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = builder.node("Resize", "Resize", [first_input(node), None, scales], "", **options)
    parameters = [
        builder.constant("scale", grid.level_scale),
        builder.constant("zero_point", np.array(grid.zero_point, np.uint8)),
    ]
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        x = builder.node(op_type, op_type, [x, *parameters])
    node.replace_input_with(0, x)

    node.attributes.pop("kernel_shape", None)
    for name, default in (("strides", [1] * axes), ("pads", [0] * 2 * axes)):
        sizes = np.reshape(node.attributes.get_ints(name, default), (-1, axes)) * factors
        node.attributes.add(ir.AttrInt64s(name, sizes.ravel().tolist()))
