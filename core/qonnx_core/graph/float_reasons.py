"""Say why onnxruntime runs a layer in float."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, is_op, only_consumer, operand, producer
from qonnx_core.graph.layers import BLOCK_PRODUCT, INTEGER_LEVEL, Layer, has_sub_pixel_form

UNFUSED = "onnxruntime's optimizer does not fuse this pattern"
_NO_KERNEL = "onnxruntime has no integer kernel for it"
_BYTES = (np.int8, np.uint8)


def why_float(layer: Layer, kernel: str) -> str:
    node = layer.node
    if is_op(node, "ConvTranspose") and not has_sub_pixel_form(node):
        return (
            f"{_NO_KERNEL}, and to be written as a Conv it needs 2 axes with one stride, one "
            "group, no dilation and explicit padding"
        )
    if node.op_type == BLOCK_PRODUCT:
        return f"its accuracy_level is not {INTEGER_LEVEL}, so its input stays in float"
    if kernel == BLOCK_PRODUCT:
        return "its input is float; onnxruntime quantizes that by itself, which changes the results"
    origins = _origins(node.inputs[1])
    if origins is None and (layer.source is None or layer.weight is None):
        return "a product of two activations needs a quantizer on both"
    if layer.source is None:
        return f"its input is float, from {_maker(first_input(node))}, and not from a DQ"
    if layer.weight is None:
        is_decoded = any(is_op(n, "DequantizeLinear", "Cast", "Gather") for n in origins or ())
        return "its weight is stored small, but decoded" if is_decoded else "its weight is float"
    if is_op(node, "ConvTranspose"):
        return _NO_KERNEL
    for role, quantizer in (
        ("input", layer.source),
        ("weight", layer.weight),
        ("result", layer.target),
    ):
        if quantizer is not None and (reason := _unsuited(role, quantizer)):
            return reason
    if layer.target is None and is_op(node, "Conv"):
        after = only_consumer(node.outputs[0])
        goes = "to several places, or out" if after is None else f"to {after.op_type}"
        return f"its result goes {goes}, and not straight to a Q"
    if operand(node, 2) is not None and producer(node.inputs[2], "DequantizeLinear") is None:
        return "its bias is float"
    return UNFUSED


def _unsuited(role: str, quantizer: ir.Node) -> str:
    scale, zero = constant(quantizer.inputs[1]), constant(operand(quantizer, 2))
    if quantizer.attributes.get_int("block_size"):
        return f"its {role} is quantized in blocks"
    if zero is not None and zero.dtype not in _BYTES:
        return f"its {role} is {zero.dtype}, and the kernels take 8 bits"
    if role != "weight" and (scale is None or scale.size > 1):
        return (
            f"its {role} has {'a computed scale' if scale is None else 'a scale for each channel'}"
        )
    if zero is not None and (zero != zero.flat[0]).any():
        return f"the zero points of its {role} differ between channels"
    return ""


def _maker(value: ir.Value) -> str:
    node = value.producer()
    return "the model's input" if node is None else node.op_type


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
