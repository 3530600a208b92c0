"""Fold BatchNorm into each layer, and give it integer weights and, where it can, an integer bias.

onnxruntime would round a float bias by itself, and overflow without a word. So a layer either
gets an int32 bias here, or keeps a float one in a form that onnxruntime leaves alone.
"""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import Builder, first_input, remove_if_unused, replace
from qonnx_torch._export.fusion import plan_fusion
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
    if dynamic is not None and suits_integer_sums(layer, weight):
        write_integer_sums(layer, weight, dynamic, store)
        return
    source, target = activation_before(first_input(node)), activation_after(layer.result)
    if source is not None and not (source.has_zero_point and weight.suits_integer_kernels):
        source = None

    builder, bias, form = Builder(node, str(node.name)), None, Form.DEQUANTIZE
    if source is None and node.op_type != "Conv":
        # Given a DQ, onnxruntime would quantize the float input on its own (MatMulNBits).
        form = Form.ARITHMETIC
    if source is not None:
        if target is not None and (fusion := plan_fusion(layer, weight, source, target)):
            weight, layer.bias = fusion.weight, fusion.bias
            target.is_fused, target.moved = True, fusion.moved
            bias = _integer_bias(builder, layer.bias, weight, source)
        fuses = node.op_type != "Conv" or (target is not None and target.is_fused)
        if not fuses and suits_integer_sums(layer, weight):
            write_integer_sums(layer, weight, codes_on_grid(layer, source.grid), store)
            return
        if fuses and not layer.is_depthwise and weight.saturates(source.grid.top):
            form = Form.DEQUANTIZE_UNSIGNED
            store.slowed.append(quantizer.name)
    late_bias = None
    if bias is None and layer.bias.any():
        bias = builder.constant("bias", layer.bias.astype(np.float32))
        if node.op_type == "Gemm" and source is not None:
            # Without a bias of its own it still runs in integers, with a float result.
            bias, late_bias = None, bias
    _rewire(layer, store.add(node, quantizer, weight, form, layer.transposed), bias)
    if late_bias is not None:
        _add_after(node, late_bias)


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
