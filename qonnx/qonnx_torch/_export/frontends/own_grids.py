"""The `Grid` of each of our own quantizer functions, from the arguments of one call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_torch._layers.functional import fake_quantize, fake_quantize_blocks, pact, pact_spacing


def _pact(x: Tensor, low: Tensor, high: Tensor, levels: int, nearest: bool, *_: Any) -> Grid:
    step, axis = _per_channel(pact_spacing(low, high, levels), x.ndim)
    offset = _per_channel(low, x.ndim)[0]
    rounding = Rounding.HALF_UP if nearest else Rounding.FLOOR
    return Grid(step, offset, rounding, 0, levels - 1, step, offset, axis)


def _fake_quantize(x: Tensor, scale: Tensor, qmin: Tensor, qmax: Tensor, *_: Any) -> Grid:
    step, axis = _per_channel(scale, x.ndim)
    return Grid.of_scale(step, int(qmin), int(qmax), axis)


def _blocks(x: Tensor, scale: Tensor, qmin: int, qmax: int, axis: int, block: int) -> Grid:
    step = _per_channel(scale, x.ndim)[0].reshape(scale.shape)
    grid = Grid.of_scale(step, qmin, qmax, axis)
    return replace(grid, block=block, code_offset=np.full_like(step, -qmin))


def _per_channel(parameter: Tensor, rank: int) -> tuple[np.ndarray, int | None]:
    array = parameter.numpy().copy()
    if not np.isfinite(array).all():
        raise ValueError("its range is NaN or infinite")
    return (array.reshape(()), None) if array.size == 1 else (array.ravel(), rank - array.ndim)


GRID_OF: dict[Callable[..., Tensor], Callable[..., Grid]] = {
    pact: _pact,
    fake_quantize: _fake_quantize,
    fake_quantize_blocks: _blocks,
}
