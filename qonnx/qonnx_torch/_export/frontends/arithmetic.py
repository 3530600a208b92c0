"""The arithmetic that PyTorch's quantizing kernels share."""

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
    """Fake-quantize `x`. PyTorch multiplies by the reciprocal, which decides some ties."""
    scale = torch.as_tensor(scale).float()
    codes = ((x.float() * (1 / scale)).round() + zero_point).clamp(low, high)
    return ((codes - zero_point) * (scale if level_scale is None else level_scale)).to(x.dtype)


def along(numbers: Tensor, axis: int, rank: int) -> Tensor:
    return numbers.reshape(-1, *[1] * (rank - 1 - axis % rank))
