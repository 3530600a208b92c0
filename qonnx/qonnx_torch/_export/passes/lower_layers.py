"""Fold BatchNorm into each layer, and give it integer weights and, where it can, an integer bias.

onnxruntime would round a float bias by itself, and overflow without a word. So a layer either
gets an int32 bias here, or keeps a float one in a form that onnxruntime leaves alone.
"""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import Builder, first_input, remove_if_unused, replace
from qonnx_torch._export.fusion import plan_fusion
from qonnx_torch._export.halves import double_rows, in_halves
from qonnx_torch._export.integer_sums import codes_on_grid, suits_integer_sums, write_integer_sums
from qonnx_torch._export.integer_weight import IntegerWeight
from qonnx_torch._export.layer import Layer, find_layer
from qonnx_torch._export.marks import DYNAMIC_CODES, Activation, activation_after, activation_before
from qonnx_torch._export.weight_store import Form, WeightStore, squeezed


def lower_layers(graph: ir.Graph, store: WeightStore) -> None:
    for node in list(graph.all_nodes()):
        if (layer := find_layer(node)) is None:
            continue
        if layer.quantized_weight is None:
            _fold_into_floats(layer)
        else:
            _lower(layer, store)


def _fold_into_floats(layer: Layer) -> None:
    if layer.gain is None or layer.float_weight is None or layer.transposed:
        return
    builder = Builder(layer.node, str(layer.node.name))
    gain = layer.gain.reshape(-1, *[1] * (layer.float_weight.ndim - 1))
    weight = builder.constant("weight", (layer.float_weight * gain).astype(np.float32))
    _rewire(layer, weight, builder.constant("bias", layer.bias.astype(np.float32)))


def _lower(layer: Layer, store: WeightStore) -> None:
    node, quantizer = layer.node, layer.quantized_weight
    assert quantizer is not None
    weight = IntegerWeight.of(quantizer, layer.axis)
    if layer.gain is not None:
        weight.multiply(layer.gain)
    dynamic = first_input(node).meta.get(DYNAMIC_CODES)
    if store.target.fuses_layers and dynamic is not None and suits_integer_sums(layer, weight):
        write_integer_sums(layer, weight, dynamic, store)
        return
    source, is_conv = activation_before(first_input(node)), node.op_type == "Conv"
    has_codes = source is not None and source.has_zero_point
    if source is not None and has_codes and store.target.plain_pairs:
        # Such a runtime finds its own way from a DQ on each side to an integer kernel.
        _rewire(layer, _safe_weight(layer, weight, source, store), _float_bias(layer))
        return
    if source is not None and has_codes and store.target.fuses_layers:
        if _fuse(layer, weight, source, store):
            return
        # Where sizes are fixed, onnxruntime would turn DQ, MatMul and Add into a float Gemm.
        shape = first_input(node).shape
        is_at_risk = node.op_type == "MatMul" and (shape is None or shape.is_static())
        if (is_conv or is_at_risk) and suits_integer_sums(layer, weight):
            write_integer_sums(layer, weight, codes_on_grid(layer, source.grid), store)
            return
        if not is_conv and weight.suits_integer_kernels:
            # Without a bias of its own it still runs in integers, with a float result.
            _rewire(layer, _safe_weight(layer, weight, source, store), None)
            if (bias := _float_bias(layer)) is not None:
                _add_after(node, bias)
            return
    # Given a DQ, onnxruntime would quantize a product's float input on its own (MatMulNBits).
    form = Form.DEQUANTIZE if is_conv else Form.ARITHMETIC
    _rewire(layer, store.add(node, quantizer, weight, form, layer.transposed), _float_bias(layer))


def _fuse(layer: Layer, weight: IntegerWeight, source: Activation, store: WeightStore) -> bool:
    """Make the quantizer after the layer its last step, if there is one and that can be."""
    target = activation_after(layer.result)
    narrow = weight if weight.suits_integer_kernels else in_halves(layer)
    if target is None or narrow is None:
        return False
    if (fusion := plan_fusion(layer, narrow, source, target)) is None:
        return False
    target.is_fused, target.moved = True, fusion.moved
    if narrow.is_halved:
        double_rows(layer, source.grid)
    builder = Builder(layer.node, str(layer.node.name))
    bias = _integer_bias(builder, fusion.bias, fusion.weight, source)
    _rewire(layer, _safe_weight(layer, fusion.weight, source, store), bias)
    return True


def _safe_weight(
    layer: Layer, weight: IntegerWeight, source: Activation, store: WeightStore
) -> ir.Value:
    quantizer, form = layer.quantized_weight, Form.DEQUANTIZE
    assert quantizer is not None
    if not layer.is_depthwise and store.needs_unsigned(quantizer, weight, source.grid.top):
        form = Form.DEQUANTIZE_UNSIGNED
    return store.add(layer.node, quantizer, weight, form, layer.transposed)


def _float_bias(layer: Layer) -> ir.Value | None:
    builder = Builder(layer.node, str(layer.node.name))
    return builder.constant("bias", layer.bias.astype(np.float32)) if layer.bias.any() else None


def _integer_bias(
    builder: Builder, bias: np.ndarray, weight: IntegerWeight, source: Activation
) -> ir.Value | None:
    if not bias.any():
        return None
    scale = squeezed(weight.scale.astype(np.float32) * source.grid.level_scale)
    codes = builder.constant("bias.codes", np.rint(bias / scale).astype(np.int32))
    zero = builder.constant("bias.zero_point", np.zeros(scale.shape, np.int32))
    inputs = [codes, builder.constant("bias.scale", scale), zero]
    return builder.node("bias.DequantizeLinear", "DequantizeLinear", inputs, axis=0)


def _rewire(layer: Layer, weight: ir.Value, bias: ir.Value | None) -> None:
    node = layer.node
    makers = node.predecessors()
    node.resize_inputs(2 if bias is None else 3)
    node.replace_input_with(1, weight)
    if bias is not None:
        node.replace_input_with(2, bias)
    if layer.result is not node.outputs[0]:
        replace(layer.result, node.outputs[0])
    for maker in makers:
        remove_if_unused(maker)


def _add_after(node: ir.Node, bias: ir.Value) -> None:
    product = node.outputs[0]
    add = ir.node("Add", [None, bias], name=f"{node.name}.Add")
    result = add.outputs[0]
    result.name, result.type, result.shape = f"{add.name}.output", product.type, product.shape
    node.append(add)
    product.replace_all_uses_with(result, replace_graph_outputs=True)
    add.replace_input_with(0, product)
