"""Give a layer its stored weight and its bias."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, remove_if_unused, replace
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
)
from qonnx_core.lowering.weight_store import Form, WeightStore


def safe_weight(
    layer: FoldedLayer, weight: IntegerWeight, source: ActivationPlaceholder, store: WeightStore
) -> ir.Value:
    quantizer, form = layer.quantized_weight, Form.DEQUANTIZE
    assert quantizer is not None
    # On x86, the size of the input codes cannot saturate a depthwise layer.
    if store.needs_unsigned(quantizer, weight, 0 if layer.is_depthwise else source.grid.max_code):
        form = Form.DEQUANTIZE_UNSIGNED
    return store.add(layer.node, quantizer, weight, form, layer.transposed)


def float_bias(layer: FoldedLayer) -> ir.Value | None:
    builder = Builder(layer.node, str(layer.node.name))
    return builder.constant("bias", layer.bias.astype(np.float32)) if layer.bias.any() else None


def rewire(layer: FoldedLayer, weight: ir.Value, bias: ir.Value | None) -> None:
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


def add_after(node: ir.Node, bias: ir.Value) -> None:
    product = node.outputs[0]
    add = ir.node("Add", [None, bias], name=f"{node.name}.Add")
    result = add.outputs[0]
    result.name, result.type, result.shape = f"{add.name}.output", product.type, product.shape
    node.append(add)
    product.replace_all_uses_with(result, replace_graph_outputs=True)
    add.replace_input_with(0, product)
