"""A layer on 16-bit codes. A file multiplies their two bytes apart, and our kernel both at once."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, operand, scalar
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.convolutions import (
    as_signed,
    read_convolution,
    scale_and_bias,
    to_last,
)
from qonnx_runtime._backends.rewrites.matching import as_floats, made_by, matches
from qonnx_runtime._backends.rewrites.substitute import substitute


def substitute_two_bytes(graph: ir.Graph) -> None:
    """layer(high bytes) * 256 + layer(low bytes) -> Cast -> [Mul] -> [Add]"""
    for add in graph:
        low = (
            made_by(add.inputs[1], "ConvInteger", "MatMulInteger") if matches(add, "Add") else None
        )
        high = low and made_by(_before_factor(add.inputs[0], 256), low.op_type)
        if low is None or high is None or (floats := as_floats(add.outputs[0])) is None:
            continue
        codes, zeros = _before_cast(low.inputs[0]), [scalar(operand(x, 2)) for x in (high, low)]
        if codes is None or codes.dtype != ir.DataType.UINT16 or None in zeros:
            continue
        in_floats = _before_factor(_before_cast(high.inputs[0]), 1 / 256)
        if _before_cast(in_floats, ir.DataType.FLOAT) is codes and _are_one_layer(high, low):
            x_zero = int(np.dot(zeros, [256, 1]))  # type: ignore[arg-type]
            replace_layer = _convolution if low.op_type == "ConvInteger" else _product
            replace_layer(low, _before_repeat(codes), x_zero, floats)


def _before_factor(value: ir.Value | None, factor: float) -> ir.Value | None:
    node = made_by(value, "Mul")
    is_it = node is not None and np.array_equal(constant(node.inputs[1]), factor)  # type: ignore[arg-type]
    return node.inputs[0] if node and is_it else None


def _before_cast(value: ir.Value | None, to: ir.DataType = ir.DataType.UINT8) -> ir.Value | None:
    node = made_by(value, "Cast")
    return first_input(node) if node and node.attributes.get_int("to") == to else None


def _weights(layer: ir.Node) -> tuple[np.ndarray, int] | None:
    weights, zero = (constant(operand(layer, place)) for place in (1, 3))
    return None if weights is None or zero is None else as_signed(weights, zero)


def _are_one_layer(first: ir.Node, second: ir.Node) -> bool:
    (a, b), forms = map(_weights, (first, second)), (first.attributes, second.attributes)
    has_one_form = len({repr(sorted((k, v.value) for k, v in each.items())) for each in forms}) == 1
    return bool(a and b and has_one_form and a[1] == b[1] and np.array_equal(a[0], b[0]))


def _before_repeat(codes: ir.Value) -> ir.Value:
    """onnxruntime keeps a DQ and a Q of 16 bits, although they give back the same codes."""
    quantize = made_by(codes, "QuantizeLinear")
    dequantize = quantize and made_by(quantize.inputs[0], "DequantizeLinear")
    if quantize is None or dequantize is None or first_input(dequantize).dtype != codes.dtype:
        return codes
    (scale, zero), other = ([scalar(operand(n, i)) for i in (1, 2)] for n in (quantize, dequantize))
    is_same = [scale, zero] == other and zero is not None and 1e-30 < (scale or 0) < 1e30
    return first_input(dequantize) if is_same else codes


def _convolution(low: ir.Node, codes: ir.Value, x_zero: int, floats: ir.Value) -> None:
    layer = read_convolution(low, first_input(low), *low.inputs[1:])
    if layer is None or layer[1]["group"] != 1:
        return
    weights, attributes = layer
    result, steps = scale_and_bias(floats, len(weights), weights.ndim - 2)
    builder = Builder(low, str(low.name))
    x = _bytes(builder, builder.node("pixels", "Transpose", [codes], perm=to_last(weights.ndim)))
    attributes |= {"x_zero": x_zero, "channels_first": 0, "takes_words": 1}
    substitute(result, "IntegerConvToFloat", [x], {"weights": weights, **steps}, **attributes)


def _product(low: ir.Node, codes: ir.Value, x_zero: int, floats: ir.Value) -> None:
    if (signed := _weights(low)) is None or signed[0].ndim != 2:
        return
    (weights, w_zero), x = signed, _bytes(Builder(low, str(low.name)), codes)
    result, steps = scale_and_bias(floats, channels := weights.shape[1], 0)
    constants = {"weights": weights, "scale": steps["scale"], "offset": np.zeros(channels, "i4")}
    constants["bias"], zeros = steps["bias"], {"x_zero": x_zero, "w_zero": w_zero}
    substitute(result, "IntegerMatMulToFloat", [x], constants, [], takes_words=1, **zeros)


def _bytes(builder: Builder, words: ir.Value) -> ir.Value:
    result = builder.node("bytes", "WordBytes", [words], KERNEL_DOMAIN)
    result.type = ir.TensorType(ir.DataType.UINT8)
    return result
