"""Round a live weight, with a straight-through gradient. The core's `grids.py` has the grids."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qonnx_core.placement.grids import SAWB, SMALLEST_STEP, TERNARY_STEP
from qonnx_core.scheme.saturation import INT16_MAX
from qonnx_torch._layers.functional import (
    fake_quantize,
    fake_quantize_blocks,
    pact,
)
from qonnx_torch._support.devices import beside, widened


@dataclass(frozen=True)
class FittedRounding:
    """What GPTQ chose, relative to the weight, so that it follows that in training."""

    # The step, as a multiple of the mean size of the weights that share it.
    scale: Tensor
    # What is added to each weight before it is rounded, in steps.
    offset: Tensor

    @classmethod
    def of(
        cls, weight: Tensor, moved: Tensor, step: Tensor, axis: int, group_size: int
    ) -> "FittedRounding":
        """With it, `weight` rounds as `moved` does. That has a row for each output channel."""
        rows = _rows(weight, axis)
        size = _mean_size(rows, group_size)
        offset = (moved - rows) / _spread(step, group_size, rows.shape[1])
        offset *= _spread(size > 0, group_size, rows.shape[1])
        offset = offset.reshape(weight.movedim(axis, 0).shape).movedim(0, axis).contiguous()
        return cls(torch.where(size > 0, step / size, 1), offset)


def quantize_weight(
    weight: Tensor,
    bits: int,
    headroom: Tensor | int | None = None,
    axis: int = 0,
    group_size: int = 0,
    fitted: FittedRounding | None = None,
    needs_zero: bool = False,
) -> Tensor:
    """Round each output channel, which lie along `axis`, or each group within it, symmetrically.

    With `headroom`, the sum of two codes times an input code up to that fits 16 bits.
    """
    rows, half = _rows(weight, axis), 2 ** (bits - 1)
    pair = None if headroom is None else INT16_MAX // beside(rows, headroom).float().round()
    by_channel = (-1, *[1] * (weight.ndim - 1 - axis))
    dtype, clip = weight.dtype, None
    lacks_zero = bits in SAWB and not group_size and not needs_zero
    if fitted is not None:
        step = (fitted.scale.float() * _mean_size(rows, group_size)).clamp(min=SMALLEST_STEP)
        steps = _spread(step, group_size, rows.shape[1])
        steps = steps.movedim(0, axis) if group_size else steps.reshape(by_channel)
        weight = torch.addcmul(weight.float(), fitted.offset.float(), steps)
        if pair is not None:
            # Training may have grown a pair beyond its bound.
            positions = _rows(weight, axis) / step[:, None]
            low, high = (_code_bound(side, pair) * step for side in (-positions, positions))
            weight = weight.clamp(-low.reshape(by_channel), high.reshape(by_channel))
    elif lacks_zero:
        step = clip = _sawb_clip(rows, *SAWB[bits])
    else:
        step = _nearest_step(rows, half, pair, group_size).clamp(min=SMALLEST_STEP)

    if group_size:
        scale = step.movedim(0, axis).contiguous()
        weight = fake_quantize_blocks(weight, scale, -half, half - 1, 1 - axis, group_size)
    elif lacks_zero:
        clip = (step * (half - 0.5) if clip is None else clip).reshape(by_channel)
        weight = pact(weight, -clip, clip, 2**bits, True, False)
    else:
        bound = beside(step, half - 1)
        weight = fake_quantize(weight, step.reshape(by_channel), -bound, bound, "weight")
    return weight if weight.dtype == dtype else weight.to(dtype)


def _rows(weight: Tensor, axis: int) -> Tensor:
    return weight.detach().float().movedim(axis, 0).flatten(1)


def _groups(rows: Tensor, size: int) -> Tensor:
    missing = -rows.shape[1] % size
    return (F.pad(rows, (0, missing)) if missing else rows).unflatten(1, (-1, size))


def _spread(numbers: Tensor, group_size: int, columns: int) -> Tensor:
    return numbers.repeat_interleave(group_size, 1)[:, :columns] if group_size else numbers[:, None]


def _mean_size(rows: Tensor, group_size: int) -> Tensor:
    # In float64, so that the order of the sums cannot reach the result's last bit.
    parts = _groups(rows, group_size) if group_size else rows
    return widened(parts.abs()).mean(-1).float().to(rows.device)


def _nearest_step(rows: Tensor, half: int, pair: Tensor | None, group_size: int) -> Tensor:
    if group_size:
        groups = _groups(rows, group_size)
        low, high = groups.amin(2), groups.amax(2)
        return torch.maximum(high / beside(high, half - 1), -low / half)
    step = rows.abs().amax(1) / beside(rows, half - 1)
    if half == 2:
        return torch.minimum(TERNARY_STEP * _mean_size(rows, 0), step)
    if pair is None:
        return step
    pairs = (side.topk(min(2, rows.shape[1]))[0].relu().sum(1) for side in (rows, -rows))
    # Rounding can add a half to each of the two.
    return torch.maximum(step, torch.maximum(*pairs) / (pair - 0.99))


def _code_bound(positions: Tensor, pair: Tensor) -> Tensor:
    """For each row, the position up to which no two of its codes add up to more than `pair`."""
    second = F.pad(positions, (0, 2)).topk(2)[0][:, 1].round()
    return torch.maximum(pair - second, pair // 2) + 0.45


def _sawb_clip(rows: Tensor, a: float, b: float) -> Tensor:
    largest, rows = rows.abs().amax(1), widened(rows)
    mean = rows.abs().mean(1)
    clip = torch.maximum(a * rows.square().mean(1).sqrt() - b * mean, mean)
    return torch.minimum(clip.float().to(largest.device), largest).clamp(min=16 * SMALLEST_STEP)
