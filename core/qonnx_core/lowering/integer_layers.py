"""Write a layer in the forms that onnxruntime's CPU provider runs in integers."""

import dataclasses

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, replace
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.fusion import Fusion, plan_fusion
from qonnx_core.lowering.integer_sums import (
    codes_on_grid,
    suits_integer_sums,
    write_integer_sums,
)
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.layer_edits import add_after, float_bias, rewire, safe_weight
from qonnx_core.lowering.offsets import with_channel_zero_points, write_offset_layer
from qonnx_core.lowering.placeholders import (
    DYNAMIC_CODES,
    ActivationPlaceholder,
    activation_after,
    activation_before,
    set_placeholder,
)
from qonnx_core.lowering.split_weights import as_split_weight, double_rows
from qonnx_core.lowering.sub_pixel import SubPixelForm
from qonnx_core.lowering.weight_store import Form, WeightStore, squeezed


def write_integer_layer(
    layer: FoldedLayer, weight: IntegerWeight, store: WeightStore, rounds_bias: bool = True
) -> bool:
    """Return whether the layer has such a form. The fastest needs an int32 bias."""
    node, x = layer.node, first_input(layer.node)
    summed = with_channel_zero_points(layer, weight)
    if (dynamic := x.meta.get(DYNAMIC_CODES)) is not None and suits_integer_sums(layer, summed):
        write_integer_sums(layer, summed, dynamic, store)
        return True
    if (source := activation_before(x)) is None:
        return False
    if _has_two_bytes(source) and suits_integer_sums(layer, weight, source.grid):
        write_integer_sums(layer, weight, codes_on_grid(layer, source.grid), store)
        return True
    if not source.has_zero_point:
        has_offset = source.grid.zero_point is None
        return has_offset and write_offset_layer(layer, summed, source.grid, store)
    if rounds_bias and _fuse(layer, weight, source, store):
        return True
    is_conv = "Conv" in node.op_type
    # Where sizes are fixed, onnxruntime would turn DQ, MatMul and Add into a float Gemm.
    is_at_risk = node.op_type == "MatMul" and (x.shape is None or x.shape.is_static())
    if (is_conv or is_at_risk or summed is not weight) and suits_integer_sums(layer, summed):
        write_integer_sums(layer, summed, codes_on_grid(layer, source.grid), store)
        return True
    if is_conv or not weight.suits_integer_kernels:
        return False
    # Without a bias of its own it still runs in integers, with a float result.
    rewire(layer, safe_weight(layer, weight, source, store), None)
    if (bias := float_bias(layer)) is not None:
        add_after(node, bias)
    return True


def _has_two_bytes(source: ActivationPlaceholder) -> bool:
    grid = source.grid
    return grid.axis is None and 255 < grid.max_code < 2**16 and grid.zero_point is not None


def _fuse(
    layer: FoldedLayer, weight: IntegerWeight, source: ActivationPlaceholder, store: WeightStore
) -> bool:
    """Make the quantizer after the layer its last step, if there is one and that can be."""
    target = activation_after(layer.result)
    narrow = weight if weight.suits_integer_kernels else as_split_weight(layer)
    if target is None or narrow is None:
        return False
    if (fusion := plan_fusion(layer, narrow, source, target)) is None:
        return False
    (quantizer,) = layer.result.consumers()
    set_placeholder(quantizer, dataclasses.replace(target, fusion_error=fusion.moved))
    if layer.node.op_type == "ConvTranspose":
        _write_sub_pixel(layer, fusion, source, target, store)
        return True
    if narrow.is_split:
        double_rows(layer, source.grid)
    builder = Builder(layer.node, str(layer.node.name))
    bias = _integer_bias(builder, fusion.bias, fusion.weight.scale, source)
    rewire(layer, safe_weight(layer, fusion.weight, source, store), bias)
    return True


def _write_sub_pixel(
    layer: FoldedLayer,
    fusion: Fusion,
    source: ActivationPlaceholder,
    target: ActivationPlaceholder,
    store: WeightStore,
) -> None:
    """The Conv ends in a copy of the target's Q, so the target's codes keep the model's shape."""
    node, quantizer, weight = layer.node, layer.quantized_weight, fusion.weight
    assert quantizer is not None
    phases = SubPixelForm(node, weight.codes.shape)
    unsigned = store.needs_unsigned(quantizer, weight, source.grid.max_code)
    stored = store.add(node, quantizer, weight, Form.UNSIGNED if unsigned else Form.CODES)
    dtype, zero_point = weight.container(unsigned)

    builder, scale = Builder(node, quantizer.name), phases.for_each_phase(weight.scale)
    inputs = [
        phases.weight(stored, dtype(zero_point)),
        builder.constant("scale", squeezed(scale.astype(np.float32))),
        builder.constant("zero_point", squeezed(np.full(scale.shape, zero_point, dtype))),
    ]
    operands = [builder.node("DequantizeLinear", "DequantizeLinear", inputs, axis=0)]
    builder = Builder(node, str(node.name))
    if bias := _integer_bias(builder, phases.for_each_phase(fusion.bias), scale, source):
        operands.append(bias)
    result = builder.node("Conv", "Conv", [first_input(node), *operands], **phases.attributes)
    grid = (
        builder.constant("result.scale", target.grid.scale),
        builder.constant("result.zero_point", np.uint8(target.input_zero_point)),
    )
    replace(layer.result, phases.to_pixels(result, grid))


def _integer_bias(
    builder: Builder, bias: np.ndarray, weight_scale: np.ndarray, source: ActivationPlaceholder
) -> ir.Value | None:
    if not bias.any():
        return None
    scale = squeezed(weight_scale.astype(np.float32) * source.grid.level_scale)
    codes = builder.constant("bias.codes", np.rint(bias / scale).astype(np.int32))
    zero = builder.constant("bias.zero_point", np.zeros(scale.shape, np.int32))
    inputs = [codes, builder.constant("bias.scale", scale), zero]
    return builder.node("bias.DequantizeLinear", "DequantizeLinear", inputs, axis=0)
