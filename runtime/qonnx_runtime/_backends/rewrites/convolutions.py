"""Read a convolution as our kernels take it, on any device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, operand
from qonnx_runtime._backends.rewrites.matching import as_floats, made_by, next_step
from qonnx_runtime._backends.rewrites.missed import decline
from qonnx_runtime._backends.rewrites.substitute import substitute

_SAME_PADDING = {"NOTSET": 0, "VALID": 0, "SAME_UPPER": 1, "SAME_LOWER": 2}
_LARGEST_STEP = 4096
# With fewer input channels than this, a kernel reads the planes itself: a Transpose would be slow.
THIN = 8


def read_convolution(
    node: ir.Node, x: ir.Value, *given: ir.Value | None
) -> tuple[np.ndarray, dict[str, Any]] | None:
    """The weights as int8, and the attributes. `given` is w, x's zero point and w's."""
    weights, x_zero, w_zero = (np.zeros((), np.uint8) if v is None else constant(v) for v in given)
    if weights is None or x_zero is None or w_zero is None:
        return decline(node, "its weights or zero points are computed as the model runs")
    if weights.ndim not in (3, 4):
        return decline(node, "it slides over more than two axes")
    if (given[1] or x).dtype != ir.DataType.UINT8 or x_zero.size != 1:
        return decline(node, "its input is not uint8 with one zero point")
    if (signed := as_signed(weights, w_zero)) is None:
        return decline(node, "its weights do not have 8 bits and one zero point for all channels")
    windows, group = read_windows(node, weights.shape[2:]), node.attributes.get_int("group", 1)
    if windows is None or group < 1 or len(weights) % group:
        return decline(node, "our kernels do not take its padding, strides or groups")
    return signed[0], windows | {"x_zero": x_zero.item(), "w_zero": signed[1], "group": group}


def is_dense_or_depthwise(weights: np.ndarray, attributes: dict[str, Any]) -> bool:
    return attributes["group"] == 1 or weights.shape[:2] == (attributes["group"], 1)


def as_signed(weights: np.ndarray, zero_points: np.ndarray) -> tuple[np.ndarray, int] | None:
    """8-bit weights as int8 with a zero point, if all channels have the same one."""
    if weights.dtype not in (np.int8, np.uint8) or not weights.size:
        return None
    if len(np.unique(zero_points)) != 1:
        return None
    zero = int(zero_points.flat[0])
    if weights.dtype == np.uint8:
        return (weights ^ np.uint8(128)).view(np.int8), zero - 128
    return weights, zero


def read_windows(node: ir.Node, kernel: Sequence[int]) -> dict[str, Any] | None:
    """The attributes that place the windows of a convolution or a pooling."""
    axes, padding = len(kernel), node.attributes.get_string("auto_pad", "NOTSET")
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
    if min(steps["pads"]) < 0:
        return None
    largest = max(*kernel, *(max(values) for values in steps.values()))
    # With `auto_pad`, onnxruntime has its own ideas about pads, dilations and skipped pixels.
    skips = (np.array(steps["strides"]) > kernel).any()
    is_odd = padding != "NOTSET" and (any(steps["pads"]) or max(steps["dilations"]) > 1 or skips)
    if largest > _LARGEST_STEP or is_odd or padding not in _SAME_PADDING:
        return None
    return {**steps, "same_padding": _SAME_PADDING[padding]}


def read_pool(node: ir.Node) -> dict[str, Any] | None:
    kernel = list(node.attributes.get_ints("kernel_shape", ()))
    if len(kernel) != 2 or (windows := read_windows(node, kernel)) is None:
        return None
    rounds_up = node.attributes.get_int("ceil_mode", 0)
    if rounds_up and node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
        return None
    return windows | {"kernel_shape": kernel, "ceil_mode": rounds_up}


def read_average_pool(node: ir.Node) -> dict[str, Any] | None:
    pool, counts_padding = read_pool(node), node.attributes.get_int("count_include_pad", 0)
    # onnxruntime's kernel for codes has no dilations, and would count taps beyond the padding.
    if pool is None or max(pool["dilations"]) > 1 or (counts_padding and pool["ceil_mode"]):
        return None
    return pool | {"count_include_pad": counts_padding}


def substitute_convolution_to_floats(node: ir.Node, takes_groups: bool = False) -> None:
    """ConvInteger -> Cast -> [Mul] -> [Add]"""
    layer = read_convolution(node, first_input(node), *(operand(node, i) for i in (1, 2, 3)))
    if layer is None or (layer[1]["group"] != 1 and not takes_groups):
        return None
    if (floats := as_floats(node.outputs[0])) is None:
        return decline(node, "its sums are not cast to float32 right away")
    (weights, attributes), x = layer, first_input(node)
    result, steps = scale_and_bias(floats, len(weights), weights.ndim - 2)
    pixels = transposed_from(x, to_first(weights.ndim))
    attributes["channels_first"] = int(pixels is None)
    constants = {"weights": weights, **steps}
    substitute(result, "IntegerConvToFloat", [pixels or x], constants, **attributes)


def scale_and_bias(
    floats: ir.Value, channels: int, later_axes: int
) -> tuple[ir.Value, dict[str, np.ndarray]]:
    """The result of `floats -> [Mul] -> [Add]`, and those steps' numbers for each channel."""
    numbers = {}
    # Adding -0 changes no number, not even -0.
    for role, op_type, neutral in (("scale", "Mul", 1.0), ("bias", "Add", -0.0)):
        numbers[role] = np.full(channels, neutral, np.float32)
        if (step := next_step(floats, op_type)) is not None:
            array = constant(step.inputs[1 if step.inputs[0] is floats else 0])
            if array is not None and _is_per_channel(array, channels, later_axes):
                floats, numbers[role][:] = step.outputs[0], array.ravel()
    return floats, numbers


def _is_per_channel(array: np.ndarray, channels: int, later_axes: int) -> bool:
    # A convolution is sure to have a batch axis. A product of matrices may have no other axis.
    shape = (channels, *[1] * later_axes)
    shapes = (shape, (1, *shape)) if later_axes else (shape,)
    return array.shape in shapes or (array.size == 1 and array.ndim <= len(shapes[-1]))


def to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def transposed_from(value: ir.Value, order: list[int]) -> ir.Value | None:
    node = made_by(value, "Transpose")
    return (
        first_input(node) if node and list(node.attributes.get_ints("perm", ())) == order else None
    )
