"""PyTorch's fake-quantizing operators, as the plain arithmetic that their CPU kernels do."""

from collections.abc import Callable

import torch
from torch import Tensor

Number = Tensor | float


def _per_tensor(
    input: Tensor, scale: Number, zero_point: Number, quant_min: int, quant_max: int
) -> Tensor:
    scale = torch.as_tensor(scale).float().reshape(())
    zero_point = torch.as_tensor(zero_point).float().reshape(())
    return _snap(input, scale, zero_point, quant_min, quant_max)


def _per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    shape = -1, *[1] * (input.ndim - 1 - axis % input.ndim)
    scale, whole = scale.float().reshape(shape), not zero_point.is_floating_point()
    zero_point = zero_point.float().reshape(shape)
    if whole:
        return _snap(input, scale, zero_point, quant_min, quant_max)
    return (
        (zero_point + input * (1 / scale)).round().clamp(quant_min, quant_max) - zero_point
    ) * scale


def _snap(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    codes = ((x.float() * (1 / scale)).round() + zero_point).clamp(low, high)
    return ((codes - zero_point) * scale).to(x.dtype)


STAND_INS: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    torch.fake_quantize_per_tensor_affine: _per_tensor,
    torch.fake_quantize_per_channel_affine: _per_channel,
}
