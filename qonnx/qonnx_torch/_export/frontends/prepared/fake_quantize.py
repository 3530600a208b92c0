"""PyTorch's fake-quantize operators, as the plain arithmetic that their CPU kernels do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qonnx_torch._export.frontends.arithmetic import Number, along, snap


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


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "fake_quantize_per_tensor_affine": _per_tensor,
    "fake_quantize_per_channel_affine": _per_channel,
    "_fake_quantize_learnable_per_tensor_affine": _learnable_per_tensor,
    "_fake_quantize_learnable_per_channel_affine": _learnable_per_channel,
    "fused_moving_avg_obs_fake_quant": _with_observer,
}
