"""PyTorch's quantizing operators on floats, as the plain arithmetic that their CPU kernels do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Number = Tensor | float


def snap(
    x: Tensor,
    scale: Number,
    zero_point: Number,
    low: int,
    high: int,
    level_scale: Number | None = None,
) -> Tensor:
    scale = torch.as_tensor(scale).float()
    codes = ((x.float() * (1 / scale)).round() + zero_point).clamp(low, high)
    return ((codes - zero_point) * (scale if level_scale is None else level_scale)).to(x.dtype)


def along(numbers: Tensor, axis: int, rank: int) -> Tensor:
    return numbers.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _per_tensor(
    input: Tensor, scale: Number, zero_point: Number, quant_min: int, quant_max: int
) -> Tensor:
    scale, zero_point = (torch.as_tensor(n).float().reshape(()) for n in (scale, zero_point))
    return snap(input, scale, zero_point, quant_min, quant_max)


def _per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    whole = not zero_point.is_floating_point()
    scale, zero_point = (along(n.float(), axis, input.ndim) for n in (scale, zero_point))
    if whole:
        return snap(input, scale, zero_point, quant_min, quant_max)
    return (
        (zero_point + input * (1 / scale)).round().clamp(quant_min, quant_max) - zero_point
    ) * scale


def _learnable_per_tensor(
    input: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, *_: Any
) -> Tensor:
    return _per_tensor(input, scale, zero_point.round().clamp(low, high), low, high)


def _learnable_per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, *_: Any
) -> Tensor:
    return _per_channel(input, scale, zero_point.round().clamp(low, high).int(), axis, low, high)


def _with_observer(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Tensor:
    """The kernel has written `scale` and `zero_point` from the frozen range, in the eager run."""
    if not fake_quant_on.item():
        return input.clone()
    if per_row_fake_quant:
        return _per_channel(input, scale, zero_point, ch_axis, quant_min, quant_max)
    return _per_tensor(input, scale, zero_point, quant_min, quant_max)


def _quantize(
    x: Tensor, scale: Number, zero_point: Number, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    # These operators take the reciprocal in float64.
    inverse = (1 / torch.as_tensor(scale, dtype=torch.float64)).float()
    return ((x * inverse).round() + _as_float(zero_point)).clamp(low, high).to(dtype)


def _dequantize(codes: Tensor, scale: Number, zero_point: Number, *_: Any, **__: Any) -> Tensor:
    return (codes.float() - _as_float(zero_point)) * _as_float(scale)


def _quantize_per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    scale, zero_point = (along(n, axis, x.ndim) for n in (scale, zero_point))
    return ((x * (1 / scale)).round() + zero_point).clamp(low, high).to(dtype)


def _dequantize_per_channel(
    codes: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, *_: Any, **__: Any
) -> Tensor:
    shift = 0 if zero_point is None else along(zero_point, axis, codes.ndim)
    return ((codes.float() - shift) * along(scale, axis, codes.ndim)).float()


def _choose_scale(x: Tensor, low: int, high: int, eps: float, *_: Any) -> tuple[Tensor, Tensor]:
    least, most = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = ((most - least) / float(high - low)).clamp(min=eps)
    return scale.reshape(1), (low - (least / scale).round()).clamp(low, high).reshape(1)


def _as_float(number: Number) -> Tensor:
    return torch.as_tensor(number).float().reshape(())


DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor"

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "fake_quantize_per_tensor_affine": _per_tensor,
    "fake_quantize_per_channel_affine": _per_channel,
    "_fake_quantize_learnable_per_tensor_affine": _learnable_per_tensor,
    "_fake_quantize_learnable_per_channel_affine": _learnable_per_channel,
    "fused_moving_avg_obs_fake_quant": _with_observer,
    "quantized_decomposed::quantize_per_tensor": _quantize,
    DEQUANTIZE: _dequantize,
    "quantized_decomposed::quantize_per_channel": _quantize_per_channel,
    "quantized_decomposed::dequantize_per_channel": _dequantize_per_channel,
    "quantized_decomposed::choose_qparams": _choose_scale,
}
