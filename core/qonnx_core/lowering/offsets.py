"""Run a layer in integers although its input or its weight has no single zero point."""

import dataclasses

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, is_op
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_sums import Codes, suits_integer_sums, write_integer_sums
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.weight_store import WeightStore
from qonnx_core.scheme.grid import Grid


def with_channel_zero_points(layer: FoldedLayer, weight: IntegerWeight) -> IntegerWeight:
    """MatMulInteger takes a zero point for each channel, around which a weight may need 9 bits."""
    quantizer = layer.quantized_weight
    assert quantizer is not None
    grid, is_product = quantizer.grid, is_op(layer.node, "Gemm", "MatMul")
    if weight.suits_integer_kernels or not is_product or layer.gain is not None:
        return weight
    zeros = grid.zero_codes
    if (
        zeros is None
        or (zeros % 1).any()
        or zeros.min() < 0
        or max(zeros.max(), grid.max_code) > 255
    ):
        return weight
    codes = IntegerWeight.of_codes(grid, quantizer.codes, layer.axis)
    if codes.container(unsigned=True)[1]:
        return weight
    return dataclasses.replace(codes, zero_points=zeros.astype(np.int32))


def write_offset_layer(
    layer: FoldedLayer, weight: IntegerWeight, grid: Grid, store: WeightStore
) -> bool:
    """For an input of `code * scale + offset`, as LSQ+ and a PACT with a free `low` give.

    The layer's result is that on the codes, plus the offset times the sum of the weights. Padding
    is 0 and not the offset, so at the borders that sum has fewer taps.
    """
    node, x = layer.node, first_input(layer.node)
    is_plain = grid.axis is None and grid.max_code <= 255 and grid.level_scale > 0
    is_dense = node.op_type != "ConvTranspose" and node.attributes.get_int("group", 1) == 1
    if not (is_plain and is_dense and suits_integer_sums(layer, weight)):
        return False
    builder, offset = Builder(node, f"{node.name}.input"), grid.levels(np.array(0))
    scale, zero = builder.constant("scale", grid.level_scale), builder.constant("zero", np.uint8(0))
    steps = builder.node("Sub", "Sub", [x, builder.constant("offset", offset)])
    codes = Codes(
        builder.node("codes", "QuantizeLinear", [steps, scale, zero]), scale, zero, grid.max_code
    )

    values = np.moveaxis(weight.centred, weight.axis, 0)
    taps = (values.sum(1, keepdims=True).T * weight.scale * float(offset)).T
    padding = node.attributes.get_string("auto_pad", "NOTSET")
    if any(node.attributes.get_ints("pads", ())) or padding.startswith("SAME"):
        write_integer_sums(layer, weight, codes, store, _on_ones(builder, node, taps))
    else:
        bias = layer.bias + taps.reshape(len(taps), -1).sum(1)
        write_integer_sums(dataclasses.replace(layer, bias=bias), weight, codes, store)
    return True


def _on_ones(builder: Builder, node: ir.Node, taps: np.ndarray) -> ir.Value:
    """The convolution with `taps` of one image of one channel, as large as the node's input."""
    sizes = builder.node("Shape", "Shape", node.inputs[:1], start=2)
    leading = builder.constant("leading", np.array([1, 1], np.int64))
    shape = builder.node("shape", "Concat", [leading, sizes], axis=0)
    ones = builder.node("ones", "Expand", [builder.constant("one", np.float32(1)), shape])
    weight = builder.constant("taps", taps.astype(np.float32))
    return builder.node("borders", "Conv", [ones, weight], "", **node.attributes)
