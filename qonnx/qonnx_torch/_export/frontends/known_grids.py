"""The grid of a constant that one of PyTorch's quantizing operators has just computed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.quantizers import WeightQuantizer

# A scale and a zero point, the axis along which they vary, and the size of their blocks.
Parameters = tuple[Any, Any, int, int]

# As far as float32 can move a level, as a share of the largest.
_TOLERANCE = 2.0**-20


def _per_tensor(x: Tensor, scale: Any, zero_point: Any, *_: Any, **__: Any) -> Parameters:
    return scale, zero_point, 0, 0


def _per_channel(x: Tensor, scale: Any, zero_point: Any, axis: int, *_: Any, **__: Any) -> Any:
    return scale, zero_point, axis, 0


def _of_tensor(x: Tensor) -> Parameters | None:
    if not isinstance(x, Tensor) or not x.is_quantized:
        return None
    if x.qscheme() == torch.per_tensor_affine:
        return x.q_scale(), x.q_zero_point(), 0, 0
    return x.q_per_channel_scales(), x.q_per_channel_zero_points(), x.q_per_channel_axis(), 0


def _in_blocks(x: Tensor, block: list[int], scale: Any, zero: Any, *_: Any, **__: Any) -> Any:
    if scale.numel() in (1, len(x)) and list(block[1:]) == list(x.shape[1:]):
        return scale, zero, 0, 0
    return (scale, zero, 0, block[1]) if len(block) == 2 and block[0] == 1 else None


_PARAMETERS: dict[str, Callable[..., Parameters | None]] = {
    "fake_quantize_per_tensor_affine": _per_tensor,
    "fake_quantize_per_channel_affine": _per_channel,
    "_fake_quantize_learnable_per_tensor_affine": lambda x, s, z, *_: (s, z.round(), 0, 0),
    "_fake_quantize_learnable_per_channel_affine": lambda x, s, z, a, *_: (s, z.round(), a, 0),
    "fused_moving_avg_obs_fake_quant": lambda *a, **_: (a[5], a[6], a[10], 0) if a[2] else None,
    "quantized_decomposed::dequantize_per_tensor": _per_tensor,
    "quantized_decomposed::dequantize_per_channel": _per_channel,
    "dequantize": _of_tensor,
    "torchao::dequantize_affine": _in_blocks,
}


def known_weight(name: str, args: Any, kwargs: Any, result: Any) -> WeightQuantizer | None:
    """`result` on its grid, still without a name, if the operator `name` says what that is."""
    if name not in _PARAMETERS or not args or type(result) is not Tensor:
        return None
    if result.dtype != torch.float32 or result.ndim < 2 or result.numel() < 2:
        return None
    if (parameters := _PARAMETERS[name](*args, **kwargs)) is None:
        return None
    values = result.detach().contiguous().numpy().copy()
    axis, block = parameters[2] % values.ndim, parameters[3]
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
