"""Give integer convolutions to our kernels, where those are the faster ones."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    constant,
    first_input,
    is_op,
    operand,
    scalar,
)
from qonnx_runtime._backends.rewrites.convolutions import (
    THIN,
    is_dense_or_depthwise,
    read_convolution,
    substitute_convolution_to_floats,
    to_last,
    transposed_from,
)
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, substitute


def substitute_convolutions(graph: ir.Graph, has_vnni: bool) -> None:
    for node in graph:
        if node.op_type == "QLinearConv" and node.attributes.get_int("channels_last"):
            _substitute_to_codes(node, has_vnni)
        elif is_op(node, "ConvInteger"):
            substitute_convolution_to_floats(node)


def _substitute_to_codes(node: ir.Node, has_vnni: bool) -> None:
    x_scale, w_scale, y_scale, bias = (constant(operand(node, i)) for i in (1, 4, 6, 8))
    if x_scale is None or w_scale is None or y_scale is None or x_scale.size * y_scale.size != 1:
        return
    layer = read_convolution(node, first_input(node), *(operand(node, i) for i in (3, 2, 5)))
    if layer is None or not is_dense_or_depthwise(*layer):
        return
    y_zero = scalar(node.inputs[7])
    if y_zero is None or (bias is None and operand(node, 8) is not None):
        return
    weights, attributes = layer
    outputs, inputs = weights.shape[:2]
    with np.errstate(all="ignore"):
        scale = x_scale.ravel() * w_scale.ravel() / y_scale.ravel()
    bias = np.zeros(outputs, np.int32) if bias is None else bias
    if scale.size not in (1, outputs) or bias.size != outputs or not np.isfinite(scale).all():
        return
    # Without VNNI, onnxruntime's int8 kernel for wide windows is already near the core's peak.
    is_signed = node.inputs[3] is not None and node.inputs[3].dtype == ir.DataType.INT8
    if not has_vnni and is_signed and inputs >= THIN and weights[0, 0].size > 1:
        return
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
    attributes |= {"y_zero": y_zero, "channels_first": int(planes is not None)}
    substitute(node.outputs[0], "IntegerConv", [planes or x], constants, **attributes)
