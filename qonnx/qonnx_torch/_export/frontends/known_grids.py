"""The grid of a constant that a quantizing operator has just computed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.quantizers import WeightQuantizer

# As far as float32 can move a level, as a share of the largest.
_TOLERANCE = 2.0**-20


class AffineParameters(NamedTuple):
    scale: Any
    zero_point: Any
    # The axis along which they vary.
    axis: int = 0
    # If not 0, each serves this many neighbours along the last axis.
    block: int = 0


# Takes an operator's arguments. None if they do not tell.
ParameterReader = Callable[..., AffineParameters | None]


def per_tensor(x: Tensor, scale: Any, zero_point: Any, *_: Any, **__: Any) -> AffineParameters:
    return AffineParameters(scale, zero_point)


def per_channel(
    x: Tensor, scale: Any, zero: Any, axis: int, *_: Any, **__: Any
) -> AffineParameters:
    return AffineParameters(scale, zero, axis)


def known_weight(
    read: ParameterReader, args: Any, kwargs: Any, result: Any
) -> WeightQuantizer | None:
    """`result` on its grid, still without a name, if the operator's arguments say what that is."""
    if not args or type(result) is not Tensor:
        return None
    if result.dtype != torch.float32 or result.ndim < 2 or result.numel() < 2:
        return None
    if (parameters := read(*args, **kwargs)) is None:
        return None
    values = result.detach().contiguous().numpy().copy()
    axis, block = parameters.axis % values.ndim, parameters.block
    shape = (len(values), -1) if block else (-1, *[1] * (values.ndim - 1 - axis))
    scale, zero_point = np.broadcast_arrays(
        *(_as_array(numbers, shape) for numbers in parameters[:2])
    )
    steps, shifts = (a.repeat(block, axis=-1) if block else a for a in (scale, zero_point))
    with np.errstate(all="ignore"):
        whole = np.rint(values / steps + shifts)
        errors = np.abs((whole - shifts) * steps - values)
    if not ((scale > 0).all() and (errors <= _TOLERANCE * np.abs(values).max()).all()):
        return None
    if block:
        return _in_groups(values, whole, scale, zero_point, block)
    return _on_grid(values, whole, scale, zero_point, axis)


def _as_array(numbers: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = torch.as_tensor(0 if numbers is None else numbers).detach().float().numpy().copy()
    return array.reshape(shape if array.size > 1 else ())


def _on_grid(
    values: np.ndarray, whole: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, axis: int
) -> WeightQuantizer | None:
    if not (zero_point % 1).any() and (zero_point.ndim == 0 or np.ptp(whole - zero_point) < 256):
        whole, zero_point = whole - zero_point, 0 * zero_point
    qmin, qmax = int(whole.min()), int(whole.max())
    if qmax - qmin > 65535:
        return None
    scale, zero_point = (np.array(a.squeeze()) for a in (scale, zero_point))
    offset, channels = np.array(0 - zero_point * scale), axis if scale.ndim else None
    grid = Grid(scale, offset, Rounding.HALF_EVEN, qmin, qmax, scale, offset, channels)
    if zero_point.any():
        grid = replace(grid, code_offset=np.array(zero_point - qmin))
    return WeightQuantizer("", None, grid, (whole - qmin).astype(grid.code_type), values)


def _in_groups(
    values: np.ndarray, whole: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, block: int
) -> WeightQuantizer | None:
    least, most = min(whole.min(), zero_point.min()), max(whole.max(), zero_point.max())
    if most - least > 255 or (zero_point % 1).any():
        return None
    shift = zero_point - least
    offset, max_code = -shift * scale, int(most - least)
    grid = Grid(scale, offset, Rounding.HALF_EVEN, 0, max_code, scale, offset, 1, block, shift)
    return WeightQuantizer("", None, grid, (whole - least).astype(np.uint8), values)
