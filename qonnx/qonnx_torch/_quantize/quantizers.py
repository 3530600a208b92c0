"""From stored ranges and live weights to the grids that `quantize` rounds to."""

import torch
from torch import Tensor

from qonnx_torch._layers.functional import SMALLEST_STEP, fake_quantize


def quantize_activation(x: Tensor, bounds: Tensor, top: Tensor, name: str = "") -> Tensor:
    """Round to the codes 0 to `top`, spread over `bounds` such that zero is one of them."""
    low, high = bounds.float().unbind()
    scale = ((high - low) / top).clamp(min=SMALLEST_STEP)
    zero_point = (-low / scale).round()
    return fake_quantize(x, scale, -zero_point, top - zero_point, name)


def quantize_weight(weight: Tensor, limits: Tensor) -> Tensor:
    """Round each output channel symmetrically, as finely as `limits` allow."""
    largest_code, largest_pair = limits.float().unbind()
    rows = weight.detach().float().flatten(1)
    scale = rows.abs().amax(1) / largest_code
    count = min(2, rows.shape[1])
    pairs = torch.maximum(rows.relu().topk(count)[0].sum(1), (-rows).relu().topk(count)[0].sum(1))
    # Rounding can add a half to each of the two.
    scale = torch.maximum(scale, pairs / (largest_pair - 0.99)).clamp(min=SMALLEST_STEP)
    scale = scale.reshape(-1, *[1] * (weight.ndim - 1))
    return fake_quantize(weight, scale, -largest_code, largest_code, "weight")
