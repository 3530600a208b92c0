"""onnxruntime's integer kernels, with each float32 rounding in the place where it has it."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from qonnx_torch._deployed.operators import OPERATORS, along, saturated


class Operand(NamedTuple):
    """The inputs of a DQ or a Q."""

    values: Tensor
    scale: Tensor
    zero_point: Tensor


def _sums(
    node: ir.Node, x: Operand, weight: Operand, bias: Operand | None = None
) -> tuple[Tensor, Tensor]:
    """The exact sums of a layer as float32, and what one of them is worth."""
    is_conv = node.op_type == "Conv"
    axis = 0 if is_conv or node.attributes.get_int("transB") else -1
    codes = (
        x.values.double() - x.zero_point,
        weight.values.double() - along(weight.zero_point, axis, weight.values.ndim),
    )
    sums = OPERATORS[node.op_type](node, *codes)
    channels = 1 if is_conv else -1
    if bias is not None:
        sums = sums + along(bias.values, channels, sums.ndim)
    return sums.float(), along(x.scale * weight.scale, channels, sums.ndim)


def layer_to_floats(node: ir.Node, *operands: Operand) -> Tensor:
    sums, accumulator_scale = _sums(node, *operands)
    return sums * accumulator_scale


def _layer(node: ir.Node, y: Operand, *operands: Operand) -> Tensor:
    sums, accumulator_scale = _sums(node, *operands)
    return saturated(
        (sums * (accumulator_scale / y.scale)).round() + y.zero_point, y.zero_point.dtype
    )


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).float()


def _add(node: ir.Node, y: Operand, a: Operand, b: Operand) -> Tensor:
    ratio_a, ratio_b = a.scale / y.scale, b.scale / y.scale
    fixed = y.zero_point - _fma(ratio_a, a.zero_point, ratio_b * b.zero_point)
    result = _fma(a.values, ratio_a, _fma(b.values, ratio_b, fixed))
    return saturated(result.round(), y.zero_point.dtype)


def _multiply(node: ir.Node, y: Operand, a: Operand, b: Operand) -> Tensor:
    product = (a.values.float() - a.zero_point) * (b.values.float() - b.zero_point)
    result = product * (a.scale * b.scale / y.scale) + y.zero_point
    return saturated(result.round(), y.zero_point.dtype)


def _global_pool(node: ir.Node, y: Operand, x: Operand) -> Tensor:
    axes = list(range(2, x.values.ndim))
    sums = (x.values.long() - x.zero_point).sum(axes, keepdim=True).float()
    scale = x.scale / (y.scale * x.values.shape[2:].numel())
    return saturated((sums * scale).round() + y.zero_point, y.zero_point.dtype)


# From the fused node, the Q after it and the DQs before it to the codes.
TO_CODES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("QLinearConv", "QGemm", "QLinearMatMul"), _layer),
    "QLinearAdd": _add,
    "QLinearMul": _multiply,
    "QLinearGlobalAveragePool": _global_pool,
}
