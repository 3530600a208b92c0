"""Write `interpolate` with gathers wherever ONNX's Resize could differ from it.

PyTorch multiplies a size by `scale_factor` in float64, and ONNX in float32. For the nearest pixel
PyTorch multiplies by the scale's reciprocal, and ONNX divides. Each differs at some sizes only.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from qonnx_torch._support.symbolic import expression_of

aten = torch.ops.aten
_MODES = {
    **{getattr(aten, f"upsample_nearest{n}d").vec: "nearest" for n in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{n}d").vec: "nearest-exact" for n in (1, 2, 3)},
    aten.upsample_linear1d.vec: "linear",
    aten.upsample_bilinear2d.vec: "linear",
    aten.upsample_trilinear3d.vec: "linear",
    aten.upsample_bicubic2d.vec: "cubic",
}
# For these scales, both ways of finding the nearest pixel agree at any size.
_SAFE_SCALES = (0.125, 0.25, 0.5, *range(1, 41))
# PyTorch has another kernel for images whose output height and width sum to this at most.
_SMALL_IMAGE = 128


def exact_resize(node: fx.Node) -> Callable[..., Tensor] | None:
    """What to trace in place of `node`'s operator, if Resize will not do."""
    if (mode := _MODES.get(node.target)) is None:
        return None
    args: Any = fx.node.map_arg(node.args, lambda source: source.meta["val"])
    x, *_, scales = args
    before, after = (list(map(expression_of, y.shape[2:])) for y in (x, node.meta["val"]))
    axes = zip(before, after, scales or [None] * len(before), strict=True)
    if all(_resize_agrees(mode, *axis) for axis in axes):
        return None
    return partial(_interpolate, mode)


def _resize_agrees(mode: str, before: Any, after: Any, scale: float | None) -> bool:
    is_fixed = before.is_number and after.is_number
    if is_fixed and scale not in (None, *_SAFE_SCALES):
        # onnxruntime takes the product in float32, and ONNX's shape inference in float64.
        product = float(np.float32(scale)) * int(before)
        if {int(product), int(np.float32(product))} != {int(after)} or after in (
            before,
            2 * before,
        ):
            return False
    if mode in ("linear", "cubic"):
        return is_fixed or scale in (None, *_SAFE_SCALES)
    if mode == "nearest" and is_fixed:
        positions, ratio = (
            np.arange(int(after), dtype=np.float32),
            np.array([before, after], np.float32),
        )
        forward, step = (scale, 1 / scale) if scale else (ratio[1] / ratio[0], ratio[0] / ratio[1])
        in_onnx, in_torch = positions / np.float32(forward), positions * np.float32(step)
        return np.array_equal(np.floor(in_onnx), np.floor(in_torch))
    return mode == "nearest" and (scale or (after / before).cancel()) in _SAFE_SCALES


def _interpolate(mode: str, x: Tensor, sizes: Sequence[int], *options: Any) -> Tensor:
    *align_corners, scales = options
    if scales:
        sizes = [math.trunc(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    is_small = _number(sum(sizes)) <= (_SMALL_IMAGE if x.ndim == 4 else 0)
    for axis, count in enumerate(sizes, 2):
        before, after = _number(x.shape[axis]), _number(count)
        step = _number(1 / scales[axis - 2]) if scales else before / after
        positions = torch.arange(count).float()
        if mode == "nearest":
            is_plain = is_small & ((after == before) | (after == 2 * before))
            sources = positions * torch.where(is_plain, before / after, step)
        elif any(align_corners):
            sources = positions * ((before - 1) / (after - 1).clamp(min=1.0))
        elif mode == "nearest-exact":
            sources = (positions + 0.5) * step
        else:
            if mode == "linear":
                step = torch.where(after == before, _number(1), step)
            sources = ((positions + 0.5).double() * step.double() - 0.5).float()
        x = _sample(x, axis, sources, mode)
    return x


def _number(value: float) -> Tensor:
    return torch.full((), value, dtype=torch.float32)


def _sample(x: Tensor, axis: int, sources: Tensor, mode: str) -> Tensor:
    sources = sources.clamp(min=0.0) if mode == "linear" else sources
    whole, last = sources.floor(), _number(x.shape[axis] - 1)

    def pixels(offset: int) -> Tensor:
        return x.index_select(axis, torch.minimum((whole + offset).clamp(min=0.0), last).long())

    if mode.startswith("nearest"):
        return pixels(0)
    t = (sources - whole).to(x.dtype).view(-1, *[1] * (x.ndim - 1 - axis))
    if mode == "linear":
        return pixels(0) * (1 - t) + pixels(1) * t
    weights = _outer_cubic(t + 1), _inner_cubic(t), _inner_cubic(1 - t), _outer_cubic(2 - t)
    a, b, c, d = (pixels(offset) * weight for offset, weight in enumerate(weights, -1))
    return a + b + c + d


def _inner_cubic(distance: Tensor) -> Tensor:
    return (1.25 * distance - 2.25) * distance * distance + 1


def _outer_cubic(distance: Tensor) -> Tensor:
    return ((-0.75 * distance + 3.75) * distance - 6) * distance + 3
