"""Give integer convolutions to our kernels, where those are the faster ones."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    constant,
    first_input,
    is_op,
    only_consumer,
    operand,
    producer,
    scalar,
)
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, substitute

_SAME_PADDING = {"NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 2}
_LARGEST_STEP = 4096
# With fewer input channels than this, onnxruntime's kernels and its Transpose are slow.
_THIN = 8


def substitute_convolutions(graph: ir.Graph, has_vnni: bool) -> None:
    for node in graph:
        if node.op_type == "QLinearConv" and node.attributes.get_int("channels_last"):
            _substitute_to_codes(node, has_vnni)
        elif is_op(node, "ConvInteger"):
            _substitute_to_floats(node)


def _substitute_to_codes(node: ir.Node, has_vnni: bool) -> None:
    x_scale, w_scale, y_scale, bias = (constant(operand(node, i)) for i in (1, 4, 6, 8))
    if x_scale is None or w_scale is None or y_scale is None or x_scale.size * y_scale.size != 1:
        return
    layer, y_zero = _read_layer(node, 3, 2, 5), scalar(node.inputs[7])
    if layer is None or y_zero is None or (bias is None and operand(node, 8) is not None):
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
    if not has_vnni and is_signed and inputs >= _THIN and weights[0, 0].size > 1:
        return
    x = first_input(node)
    planes = (
        _transposed_from(x, _to_last(weights.ndim))
        if attributes["group"] == 1 and inputs < _THIN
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


def _substitute_to_floats(node: ir.Node) -> None:
    """ConvInteger -> Cast -> [Mul] -> [Add]"""
    layer, cast = _read_layer(node, 1, 2, 3), only_consumer(node.outputs[0])
    if layer is None or layer[1]["group"] != 1 or cast is None or not is_op(cast, "Cast"):
        return
    if cast.attributes.get_int("to") != ir.DataType.FLOAT:
        return
    (weights, attributes), result = layer, cast.outputs[0]
    constants = {"weights": weights}
    # Adding -0 changes no number, not even -0.
    for role, op_type, neutral in (("scale", "Mul", 1.0), ("bias", "Add", -0.0)):
        constants[role] = np.full(len(weights), neutral, np.float32)
        if (step := only_consumer(result)) is not None and is_op(step, op_type):
            array = constant(step.inputs[1 if step.inputs[0] is result else 0])
            if array is not None and _is_per_channel(array, weights):
                result, constants[role][:] = step.outputs[0], array.ravel()
    x = first_input(node)
    pixels = _transposed_from(x, np.argsort(_to_last(weights.ndim)).tolist())
    attributes["channels_first"] = int(pixels is None)
    substitute(result, "IntegerConvToFloat", [pixels or x], constants, **attributes)


def _read_layer(node: ir.Node, *places: int) -> tuple[np.ndarray, dict[str, Any]] | None:
    """The weights as int8, and the attributes, given the places of w, x's zero point and w's."""
    given = [operand(node, place) for place in places]
    weights, x_zero, w_zero = (np.zeros((), np.uint8) if v is None else constant(v) for v in given)
    if weights is None or x_zero is None or w_zero is None or weights.ndim not in (3, 4):
        return None
    if (given[1] or first_input(node)).dtype != ir.DataType.UINT8 or x_zero.size != 1:
        return None
    group, axes = node.attributes.get_int("group", 1), weights.ndim - 2
    if not weights.size or len(np.unique(w_zero)) != 1:
        return None
    if group != 1 and weights.shape[:2] != (group, 1):
        return None
    padding = node.attributes.get_string("auto_pad", "NOTSET")
    steps = {
        name: list(node.attributes.get_ints(name, [default] * count))
        for name, default, count in (
            ("strides", 1, axes),
            ("dilations", 1, axes),
            ("pads", 0, 2 * axes),
        )
    }
    if [len(values) for values in steps.values()] != [axes, axes, 2 * axes]:
        return None
    largest = max(*weights.shape[2:], *(max(values) for values in steps.values()))
    # With `auto_pad`, onnxruntime has its own ideas about pads, dilations and skipped pixels.
    skips = (np.array(steps["strides"]) > weights.shape[2:]).any()
    is_odd = padding != "NOTSET" and (any(steps["pads"]) or max(steps["dilations"]) > 1 or skips)
    if largest > _LARGEST_STEP or is_odd or padding not in _SAME_PADDING:
        return None
    zero = int(w_zero.flat[0])
    if weights.dtype == np.uint8:
        weights, zero = (weights ^ np.uint8(128)).view(np.int8), zero - 128
    zeros = {"x_zero": x_zero.item(), "w_zero": zero}
    return weights, {**steps, **zeros, "group": group, "same_padding": _SAME_PADDING[padding]}


def _is_per_channel(array: np.ndarray, weights: np.ndarray) -> bool:
    shape = (1,) * (weights.ndim - array.ndim) + array.shape
    return len(shape) == weights.ndim and array.size == shape[1] and shape[1] in (1, len(weights))


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _transposed_from(value: ir.Value, order: list[int]) -> ir.Value | None:
    node = producer(value, "Transpose")
    return (
        first_input(node) if node and list(node.attributes.get_ints("perm", ())) == order else None
    )
