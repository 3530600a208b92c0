"""Fold BatchNorm into each layer, and give it integer weights and, where it can, an integer bias.

onnxruntime would round a float bias by itself, and overflow without a word. So a layer either
gets an int32 bias here, or keeps a float one in a form that onnxruntime leaves alone.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input
from qonnx_core.lowering.folded_layer import INPUT_SCALES, FoldedLayer, fold_layer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.layer_edits import float_bias, rewire
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    Dynamic,
    activation_before,
)
from qonnx_core.lowering.weight_store import Form, WeightStore


class LowerLayers(LoweringPass):
    def __init__(self, store: WeightStore) -> None:
        self._store = store

    def requires(self, model: ir.Model) -> None:
        self.require_level_forms(model)
        # A layer takes the codes of a dynamic quantizer, with their computed scale.
        self.require_lowered(model, Dynamic)

    def apply(self, graph: ir.Graph) -> None:
        for node in list(graph.all_nodes()):
            if (layer := fold_layer(node)) is None:
                continue
            if layer.quantized_weight is None:
                _fold_into_floats(layer)
            else:
                _lower(layer, self._store)


def _fold_into_floats(layer: FoldedLayer) -> None:
    if layer.gain is None or layer.float_weight is None or layer.transposed:
        return
    builder = Builder(layer.node, str(layer.node.name))
    gain = layer.gain.reshape(-1, *[1] * (layer.float_weight.ndim - 1 - layer.axis))
    weight = builder.constant("weight", (layer.float_weight * gain).astype(np.float32))
    rewire(layer, weight, builder.constant("bias", layer.bias.astype(np.float32)))


def _lower(layer: FoldedLayer, store: WeightStore) -> None:
    node, quantizer = layer.node, layer.quantized_weight
    assert quantizer is not None
    weight = IntegerWeight.of(quantizer, layer.axis)
    for gain in (layer.gain, node.meta.get(INPUT_SCALES)):
        if gain is not None:
            weight.multiply(gain)
    if store.writer.write_layer(layer, weight, store):
        return
    # Given a DQ, onnxruntime would quantize a product's float input on its own (MatMulNBits).
    # A convolution on floats is quickest with a weight that is computed once, at load.
    is_on_codes = activation_before(first_input(node)) is not None
    form = Form.DEQUANTIZE if node.op_type == "Conv" and is_on_codes else Form.ARITHMETIC
    rewire(layer, store.add(node, quantizer, weight, form, layer.transposed), float_bias(layer))
