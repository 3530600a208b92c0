"""The standard forms that OpenVINO refuses or gets wrong, and others that it gets right.

Its optimizer moves each DQ down to the next layer, so that the steps between run on codes, and it
merges a Pad into the pool or the convolution after it.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    is_op,
    only_consumer,
    operand,
    producer,
    scalar,
)
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_core.graph.traits import Trait, origin
from qonnx_core.lowering import padding

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def adapt(node: ir.Node) -> None:
    has_ceil_mode = is_op(node, "AveragePool", "MaxPool") and node.attributes.get_int("ceil_mode")
    if has_ceil_mode and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET":
        padding.pad_in_place_of_ceil_mode(node)
    if _wraps(node):
        padding.wrap_with_slices(node)
    elif _may_pad_codes_wrongly(node) or (is_op(node, "AveragePool") and not _averages_codes(node)):
        _keep_in_float(node)
    elif _fuses_wrongly_with_a_q(node):
        for reader, index in list(node.outputs[0].uses()):
            _keep_in_float(reader, index)
    elif _has_risky_kernel(node):
        if padding.pads_of(node).any():
            padding.pad_in_front(node)
        if padding.pads_itself(node) or producer(first_input(node), "Pad"):
            _keep_padding_apart(node)


def refused_forms(node: ir.Node) -> Iterator[str]:
    if _wraps(node):
        yield "it has no Pad of the mode wrap"
    if is_op(node, "DequantizeLinear") and (block := node.attributes.get_int("block_size")):
        shape = first_input(node).shape
        size = shape[node.attributes.get_int("axis", 1)] if shape else None
        if isinstance(size, int) and size % block:
            yield "its last block is short"
    if is_op(node, "AveragePool") and padding.counts_padding(node):
        if _has_zero_point(first_input(node)):
            yield "it would pad the codes with 0, and not with their zero point"
        if node.attributes.get_int("ceil_mode"):
            yield "with ceil_mode, it would count more padding than there is"
    if _has_risky_kernel(node) and padding.pads_of(node).any():
        if not _is_pointwise(node) and _has_zero_point(first_input(node)):
            yield "a grouped 3-d convolution would pad the codes with 0, not their zero point"
        if _is_pointwise(node) and max(node.attributes.get_ints("strides", [1])) > 1:
            yield "a 1x1 convolution would pad after its stride, and not before"


def _wraps(node: ir.Node) -> bool:
    return is_op(node, "Pad") and node.attributes.get_string("mode") == "wrap"


def _takes_floats(node: ir.Node) -> bool:
    return first_input(node).dtype == ir.DataType.FLOAT


def _fuses_wrongly_with_a_q(node: ir.Node) -> bool:
    if is_op(node, "ReduceMax", "ReduceMin", "GlobalMaxPool"):
        return _takes_floats(node)
    if not is_op(node, *_ARITHMETIC) or not _takes_floats(node):
        return False
    # It folds a number for each channel into the Q. Next to a layer that is right, but after a
    # pool or a reshape it can give wrong codes.
    operands = [x for x in node.inputs if x is not None]
    makers = filter(None, (origin(x, Trait.POINTWISE).producer() for x in operands))
    return (
        any(array is not None and array.size > 1 for array in map(constant, operands))
        and not all(
            is_op(maker, *FLOAT_LAYERS, "LayerNormalization", "Constant") for maker in makers
        )
        and _reaches_a_q(node)
    )


def _reaches_a_q(node: ir.Node) -> bool:
    reader = only_consumer(node.outputs[0])
    while reader is not None and is_op(reader, "Clip", "Relu", "Identity", *_ARITHMETIC):
        reader = only_consumer(reader.outputs[0])
    return reader is not None and is_op(reader, "QuantizeLinear")


def _may_pad_codes_wrongly(node: ir.Node) -> bool:
    """Along a single axis, OpenVINO can pad with the code 0 in place of the value's own code."""
    if not is_op(node, "Pad") or node.attributes.get_string("mode", "constant") != "constant":
        return False
    x, is_zero = first_input(node), operand(node, 2) is None or scalar(node.inputs[2]) == 0
    is_code_0 = is_zero and producer(x, "DequantizeLinear") and not _has_zero_point(x)
    return _takes_floats(node) and not is_code_0


def _averages_codes(pool: ir.Node) -> bool:
    """Whether that is right. With no Q next, the average would be rounded to the input's steps."""
    x, reader = first_input(pool), only_consumer(pool.outputs[0])
    if not producer(x, "DequantizeLinear") or reader is None or not is_op(reader, "QuantizeLinear"):
        return False
    return not (padding.counts_padding(pool) and _has_zero_point(x))


def _has_zero_point(x: ir.Value) -> bool:
    dequantize = producer(x, "DequantizeLinear")
    if dequantize is None or (zero_point := operand(dequantize, 2)) is None:
        return False
    return (zeros := constant(zero_point)) is None or bool(zeros.any())


def _has_risky_kernel(node: ir.Node) -> bool:
    """Whether it is a convolution whose own padding can go wrong."""
    if not is_op(node, "Conv"):
        return False
    is_grouped = node.attributes.get_int("group", 1) > 1
    return _is_pointwise(node) or (is_grouped and len(padding.kernel_of(node)) == 3)


def _is_pointwise(conv: ir.Node) -> bool:
    return set(padding.kernel_of(conv)) == {1} and not padding.pads_itself(conv)


def _keep_padding_apart(conv: ir.Node) -> None:
    """Quantize the padded tensor again, which changes no value and keeps the layer in integers."""
    pad = producer(first_input(conv), "Pad")
    dequantize = pad and producer(first_input(pad), "DequantizeLinear")
    if pad is None or dequantize is None or scalar(dequantize.inputs[1]) is None:
        return _keep_in_float(conv)
    if _may_pad_codes_wrongly(pad):
        _keep_in_float(pad)
    builder, x = Builder(conv, f"{conv.name}.padded"), first_input(conv)
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        x = builder.node(op_type, op_type, [x, *dequantize.inputs[1:]])
    x.type = first_input(conv).type
    conv.replace_input_with(0, x)


def _keep_in_float(node: ir.Node, index: int = 0) -> None:
    """Max(x, -inf) changes no value, and the optimizer moves nothing across it."""
    builder, x = Builder(node, f"{node.name}.in_float"), node.inputs[index]
    assert x is not None
    lowest = builder.constant("lowest", np.array(-np.inf, (x.dtype or ir.DataType.FLOAT).numpy()))
    result = builder.node("Max", "Max", [x, lowest])
    result.type, result.shape = x.type, x.shape
    node.replace_input_with(index, result)
