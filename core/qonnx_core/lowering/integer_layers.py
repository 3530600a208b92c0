"""Write a layer in the forms that onnxruntime's CPU provider runs in integers."""

import dataclasses

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.fusion import plan_fusion
from qonnx_core.lowering.integer_sums import codes_on_grid, suits_integer_sums, write_integer_sums
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.layer_edits import float_bias, rewire, safe_weight
from qonnx_core.lowering.placeholders import (
    DYNAMIC_CODES,
    ActivationPlaceholder,
    activation_after,
    activation_before,
    set_placeholder,
)
from qonnx_core.lowering.split_weights import as_split_weight, double_rows
from qonnx_core.lowering.weight_store import WeightStore, squeezed


def write_integer_layer(layer: FoldedLayer, weight: IntegerWeight, store: WeightStore) -> bool:
    """Return whether the layer has such a form."""
    node, x = layer.node, first_input(layer.node)
    if (dynamic := x.meta.get(DYNAMIC_CODES)) is not None and suits_integer_sums(layer, weight):
        write_integer_sums(layer, weight, dynamic, store)
        return True
    if (source := activation_before(x)) is None or not source.has_zero_point:
        return False
    if _fuse(layer, weight, source, store):
        return True
    is_conv = node.op_type == "Conv"
    # Where sizes are fixed, onnxruntime would turn DQ, MatMul and Add into a float Gemm.
    is_at_risk = node.op_type == "MatMul" and (x.shape is None or x.shape.is_static())
    if (is_conv or is_at_risk) and suits_integer_sums(layer, weight):
        write_integer_sums(layer, weight, codes_on_grid(layer, source.grid), store)
        return True
    if is_conv or not weight.suits_integer_kernels:
        return False
    # Without a bias of its own it still runs in integers, with a float result.
    rewire(layer, safe_weight(layer, weight, source, store), None)
    if (bias := float_bias(layer)) is not None:
        _add_after(node, bias)
    return True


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
    if narrow.is_split:
        double_rows(layer, source.grid)
    builder = Builder(layer.node, str(layer.node.name))
    bias = _integer_bias(builder, fusion.bias, fusion.weight, source)
    rewire(layer, safe_weight(layer, fusion.weight, source, store), bias)
    return True


def _integer_bias(
    builder: Builder, bias: np.ndarray, weight: IntegerWeight, source: ActivationPlaceholder
) -> ir.Value | None:
    if not bias.any():
        return None
    scale = squeezed(weight.scale.astype(np.float32) * source.grid.level_scale)
    codes = builder.constant("bias.codes", np.rint(bias / scale).astype(np.int32))
    zero = builder.constant("bias.zero_point", np.zeros(scale.shape, np.int32))
    inputs = [codes, builder.constant("bias.scale", scale), zero]
    return builder.node("bias.DequantizeLinear", "DequantizeLinear", inputs, axis=0)


def _add_after(node: ir.Node, bias: ir.Value) -> None:
    product = node.outputs[0]
    add = ir.node("Add", [None, bias], name=f"{node.name}.Add")
    result = add.outputs[0]
    result.name, result.type, result.shape = f"{add.name}.output", product.type, product.shape
    node.append(add)
    product.replace_all_uses_with(result, replace_graph_outputs=True)
    add.replace_input_with(0, product)
