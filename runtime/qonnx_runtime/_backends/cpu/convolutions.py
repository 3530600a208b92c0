"""Give integer convolutions to our kernels."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    constant,
    first_input,
    operand,
    scalar,
)
from qonnx_runtime._backends.cpu.signed_codes import is_signed, sign_result, unsigned
from qonnx_runtime._backends.rewrites.convolutions import (
    THIN,
    read_convolution,
    substitute_convolution_to_floats,
    to_last,
    transposed_from,
)
from qonnx_runtime._backends.rewrites.matching import made_by, matches
from qonnx_runtime._backends.rewrites.missed import decline
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, is_kernel, substitute


def substitute_convolutions(graph: ir.Graph, is_timed: bool) -> None:
    for node in graph:
        if not is_timed and _stays_on_arm(node):
            decline(node, "on Arm, onnxruntime suits int8 inputs and wide weights better")
        elif matches(node, "QLinearConv") and node.attributes.get_int("channels_last"):
            _substitute_to_codes(node)
        elif matches(node, "ConvInteger"):
            substitute_convolution_to_floats(node, takes_groups=True)


def _stays_on_arm(node: ir.Node) -> bool:
    """int8 inputs suit onnxruntime there, and our dot products take no weights beyond int8."""
    if (places := {"QLinearConv": (3, 5), "ConvInteger": (1, 3)}.get(node.op_type)) is None:
        return False
    if is_signed(operand(node, 2)):
        return True
    weights, zero = (constant(operand(node, place)) for place in places)
    if weights is None or not weights.size:
        return False
    centre = int(zero.flat[0]) if zero is not None and zero.size else 0
    return int(weights.min()) < centre - 128 or int(weights.max()) > centre + 127


def _substitute_to_codes(node: ir.Node) -> None:
    x_scale, w_scale, y_scale, bias = (constant(operand(node, i)) for i in (1, 4, 6, 8))
    if x_scale is None or w_scale is None or y_scale is None or x_scale.size * y_scale.size != 1:
        return decline(node, "its scales are computed as the model runs")
    weights_value, x_zero, w_zero = (operand(node, place) for place in (3, 2, 5))
    flips = is_signed(x_zero) and is_signed(node.inputs[7]) and constant(x_zero) is not None
    if flips and x_zero is not None:
        x_zero = unsigned(node, x_zero)
    layer = read_convolution(node, first_input(node), weights_value, x_zero, w_zero)
    if layer is None:
        return
    y_zero = scalar(node.inputs[7])
    if y_zero is None or (bias is None and operand(node, 8) is not None):
        return decline(node, "its bias or its result's zero point is computed as the model runs")
    weights, attributes = layer
    outputs, inputs = weights.shape[:2]
    with np.errstate(all="ignore"):
        scale = x_scale.ravel() * w_scale.ravel() / y_scale.ravel()
    bias = np.zeros(outputs, np.int32) if bias is None else bias
    if scale.size not in (1, outputs) or bias.size != outputs or not np.isfinite(scale).all():
        return decline(node, "it lacks a finite scale or a bias for some channel")
    x = first_input(node)
    planes = (
        transposed_from(x, to_last(weights.ndim))
        if attributes["group"] == 1 and inputs < THIN
        else None
    )
    constants = {
        "weights": weights,
        "scale": np.broadcast_to(scale, outputs),
        "bias": bias,
        "table": IDENTITY,
    }
    attributes |= {"y_zero": y_zero + 128 * flips, "channels_first": int(planes is not None)}
    x = planes or x
    if flips:
        x = unsigned(node, x)
        sign_result(node)
    substitute(node.outputs[0], "IntegerConv", [x], constants, **attributes)
    if planes is not None:
        substitute_quantizer(planes)


def substitute_quantizer(codes: ir.Value) -> None:
    """Ours is quicker than onnxruntime's, and a stem can run it a few rows at a time."""
    if is_kernel(lookup := codes.producer(), "Table"):
        codes = first_input(lookup)
    node = made_by(codes, "QuantizeLinear")
    if node is None or codes.dtype != ir.DataType.UINT8 or len(codes.uses()) > 1:
        return
    scale, zero = scalar(node.inputs[1]), scalar(operand(node, 2))
    if zero is not None and scale and 1e-30 < scale < 1e30:
        substitute(
            codes, "QuantizeCodes", node.inputs[:1], {"table": IDENTITY}, scale=scale, zero=zero
        )
