"""Say why a quantized node is not on our kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, producer
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.matching.forms import unknown_form

_T = TypeVar("_T")
_REASON = "qonnx_declined"
IN_FLOAT = "onnxruntime runs it in float, and we keep its bits"
OUTRUN = "onnxruntime's kernel was the faster one on this CPU"
# Parts of the names of the operators on codes.
_QUANTIZED = ("uantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits", "Nhwc")


class Declined(Exception):
    """A fusion does not apply. It is raised before the graph is changed."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def present(found: _T | None, reason: str) -> _T:
    if found is None:
        raise Declined(reason)
    return found


def fixed(value: ir.Value | None, role: str) -> np.ndarray:
    """The contents of a value that has to be a constant."""
    return present(constant(value), f"it computes its {role} as the model runs")


@contextmanager
def noting_reason(node: ir.Node) -> Iterator[None]:
    """Leave the block if it declines, and keep why."""
    try:
        yield
    except Declined as reason:
        node.meta[_REASON] = str(reason)


def missed_nodes(graph: ir.Graph, default: str = "") -> dict[str, str]:
    """By name, each quantized node that onnxruntime runs, and why.

    `default` is the reason where no fusion has given one, if none was tried.
    """
    return {
        str(node.name): _reason(node, default)
        for node in graph.all_nodes()
        if node.domain != KERNEL_DOMAIN and _is_quantized(node)
    }


def _is_quantized(node: ir.Node) -> bool:
    if node.op_type.removeprefix("Fused") in FLOAT_LAYERS:
        return any(producer(value, "DequantizeLinear") for value in node.inputs)
    return any(part in node.op_type for part in _QUANTIZED)


def _reason(node: ir.Node, default: str) -> str:
    if node.op_type.removeprefix("Fused") in FLOAT_LAYERS:
        return str(node.meta.get(_REASON, IN_FLOAT))
    if reason := node.meta.get(_REASON) or default or unknown_form(node):
        return str(reason)
    if node.op_type == "DequantizeLinear" and constant(node.inputs[0]) is not None:
        return "it makes the weights of a step in float"
    if node.op_type.endswith("uantizeLinear"):
        return "it stands between codes and a step in float, or an input or output"
    return "none of our kernels takes its layout or its inputs' types"
