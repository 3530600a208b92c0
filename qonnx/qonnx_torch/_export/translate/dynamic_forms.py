"""Decompositions for operators whose usual translation needs to know the sizes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from qonnx_torch._export.translate.resize import exact_resize
from qonnx_torch._support.symbolic import expression_of

aten = torch.ops.aten
_ADAPTIVE_AVERAGES = (
    aten.adaptive_avg_pool1d.default,
    aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default,
    aten._adaptive_avg_pool2d.default,
)


def dynamic_form(node: fx.Node) -> Callable[..., Any] | None:
    """What to trace in place of `node`'s operator, if it works along a dynamic axis."""
    args: Any = fx.node.map_arg(node.args, lambda source: source.meta.get("val"))
    if node.target is aten.split.Tensor and _varies(args[1]):
        return lambda x, size, dim=0: _slices(x, [size] * len(node.meta["val"]), dim)
    if node.target is aten.split_with_sizes.default and _varies(*args[1]):
        return _slices
    if node.target in _ADAPTIVE_AVERAGES and _varies(*args[0].shape[-len(args[1]) :], *args[1]):
        return _adaptive_average
    return exact_resize(node)


def _varies(*sizes: int | torch.SymInt) -> bool:
    return not all(expression_of(size).is_number for size in sizes)


def _slices(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = [0, *itertools.accumulate(sizes[:-1])]
    return [aten.slice(x, dim, *ends) for ends in zip(starts, [*starts[1:], None], strict=True)]


def _adaptive_average(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Along each axis, a product with the matrix that averages each window."""
    for axis, count in zip(range(-len(sizes), 0), sizes, strict=True):
        if not _varies(count) and count == 1:
            x = x.mean(axis, keepdim=True)
            continue
        size, windows = x.shape[axis], torch.arange(count)
        # Window i spans floor(i * size / count) up to ceil((i + 1) * size / count).
        edges = torch.arange(size)[:, None] * count
        inside = ((edges + count > windows * size) & (edges < (windows + 1) * size)).to(x.dtype)
        weights = inside / inside.sum(0, keepdim=True)
        rows = x.transpose(axis, -1)
        x = (rows.flatten(0, -2) @ weights).view(*rows.shape[:-1], count).transpose(axis, -1)
    return x
