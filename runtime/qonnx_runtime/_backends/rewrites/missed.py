"""Say why a quantized node is not on our kernels."""

from typing import Any

import onnx_ir as ir

from qonnx_core.graph.edits import constant, producer
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.matching import unknown_form

_REASON = "qonnx_declined"
# Parts of the names of the operators on codes.
_QUANTIZED = ("uantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits", "Nhwc")


def decline(node: ir.Node, reason: str) -> Any:
    """Note why a rewrite leaves `node` alone, and return None."""
    node.meta[_REASON] = reason


def missed_nodes(graph: ir.Graph, default: str = "") -> dict[str, str]:
    """By name, each quantized node that onnxruntime runs, and why.

    `default` is the reason where no rewrite has given one, if none was tried.
    """
    return {
        str(node.name): _reason(node, graph, default)
        for node in graph.all_nodes()
        if node.domain != KERNEL_DOMAIN and _is_quantized(node)
    }


def _is_quantized(node: ir.Node) -> bool:
    if node.op_type.removeprefix("Fused") in FLOAT_LAYERS:
        return any(producer(value, "DequantizeLinear") for value in node.inputs)
    return any(part in node.op_type for part in _QUANTIZED)


def _reason(node: ir.Node, graph: ir.Graph, default: str) -> str:
    if node.graph is not graph:
        return "it is inside a loop or a branch"
    if node.op_type.removeprefix("Fused") in FLOAT_LAYERS:
        return "onnxruntime runs it in float, and we keep its bits"
    if reason := node.meta.get(_REASON) or default or unknown_form(node):
        return str(reason)
    if node.op_type == "DequantizeLinear" and constant(node.inputs[0]) is not None:
        return "it makes the weights of a step in float"
    if node.op_type.endswith("uantizeLinear"):
        return "it stands between codes and a step in float, or an input or output"
    return "none of our kernels takes its layout or its inputs' types"
