"""Name the layers of a file that do not run in integers, and say why."""

from collections import defaultdict

import onnx_ir as ir

from qonnx_core.graph.edits import constant, is_op
from qonnx_core.graph.layers import FLOAT_LAYERS, INTEGER_LAYERS, Layer, find_layers
from qonnx_runtime.internal import kernels_of


def list_float_layers(model: ir.Model, exact: bool) -> list[str]:
    """A line for each reason."""
    kernels, names = kernels_of(model), defaultdict(list)
    for layer in find_layers(model.graph):
        kernel = kernels.get(layer.node)
        if layer.node.op_type not in FLOAT_LAYERS or kernel in INTEGER_LAYERS:
            continue
        reason = "exact=True keeps the model's own arithmetic" if exact else _reason(layer)
        # Some fusions leave no trace of a node's name.
        if reason or kernel is not None:
            names[reason or "onnxruntime has no integer kernel for this pattern"].append(layer.name)
    for node in model.graph:
        if is_op(node, "LSTM", "GRU", "RNN"):
            names["ONNX's recurrent operators take floats"].append(str(node.name))
    return [f"{', '.join(layers)}: {reason}" for reason, layers in names.items()]


def _reason(layer: Layer) -> str | None:
    node, source, weight = layer.node, layer.source, layer.weight
    if is_op(node, "ConvTranspose"):
        return "onnxruntime has no integer ConvTranspose"
    if weight is None:
        origins = _origins(node.inputs[1])
        if origins is None:
            return "a product of two activations needs a quantizer on both"
        if not any(is_op(origin, "DequantizeLinear", "Cast", "Gather") for origin in origins):
            return "the weight is not quantized"
        return "the weight is stored small, but decoded to floats"
    if weight.attributes.get_int("block_size"):
        return "the weight has a scale for each block"
    if source is None:
        return "the input does not come straight from a quantizer with zero among its levels"
    for role, dequantize in (("input", source), ("weight", weight)):
        zero_point = dequantize.inputs[2] if dequantize.inputs[2:] else dequantize.inputs[0]
        dtype = zero_point and zero_point.dtype
        if dtype and (dtype.bitwidth > 8 or dtype.is_floating_point()):
            return f"the {role} is {dtype.name.lower()}"
    if (scale := constant(source.inputs[1])) is None or scale.size > 1:
        return "the input has no single, constant scale"
    if layer.target is None and is_op(node, "Conv"):
        return "no quantizer follows that an integer convolution could end in"
    return None


def _origins(value: ir.Value | None) -> list[ir.Node] | None:
    """The nodes that compute `value` from constants. None if it depends on an input."""
    nodes: dict[ir.Node, None] = {}
    pending = [value]
    while pending:
        if (value := pending.pop()) is None:
            continue
        if value.is_graph_input():
            return None
        if (node := value.producer()) is not None and node not in nodes:
            nodes[node] = None
            pending += node.inputs
    return list(nodes)
