"""How far a float value may lie from PyTorch's.

A share of the tensor's largest value would not do: one mask of -1e9 would let any other value pass.
"""

import numpy as np

from qonnx_core.formats.record import largest_unmasked

# As a share of a value's scale. An output may lie many float layers past a quantizer.
TOLERANCE = 1e-4
# However small a value is, it may take this share of its largest neighbours' as an error.
_OF_THE_LARGEST = 2.0**-17
_SAMPLE = 2**14
# Magnitudes that are this many times apart, with none between, belong to different quantities.
_GAP = 32
# With fewer values than this, a row's largest one says little about its scale.
_SHORTEST_SLICE = 8


def loose_tolerance(expected: np.ndarray) -> np.ndarray:
    """For a comparison that has no measure of float noise: one scale for all but the masks."""
    share = max(TOLERANCE, 4 * float(np.finfo(expected.dtype).eps))
    return share * np.maximum(_magnitudes(expected), largest_unmasked(expected))


def own_tolerance(expected: np.ndarray) -> np.ndarray:
    """Each value on a scale of its own. Measured noise has to excuse those that cancel to zero."""
    size, largest = _magnitudes(expected), largest_unmasked(expected)
    # A column of scores beside columns of pixel positions has a largest value of its own.
    nearby = np.asarray(largest, size.dtype)
    for axis, length in enumerate(size.shape):
        if size.size >= _SHORTEST_SLICE * length:
            others = tuple(other for other in range(size.ndim) if other != axis)
            nearby = np.minimum(nearby, size.max(others, keepdims=True))
    finite, eps = np.isfinite(expected), float(np.finfo(expected.dtype).eps)
    # Values around a large offset carry their signal in their differences.
    spread = np.inf
    if np.count_nonzero(finite) >= _SHORTEST_SLICE:
        top = float(expected.max(where=finite, initial=-np.inf))
        spread = top - float(expected.min(where=finite, initial=np.inf))
    # A zero has no scale of its own, and may come out as the rounding error of any other value.
    is_zero, smallest = size <= 4 * eps * largest, _smallest_scale(size)
    # In place, since an output can be larger than the model.
    with np.errstate(over="ignore"):
        scale = np.maximum(size, np.minimum(smallest, 4 * nearby), out=size)
        allowed = np.maximum(TOLERANCE * np.minimum(scale, spread), _OF_THE_LARGEST * nearby)
    rounding = np.multiply(scale, 4 * eps, out=scale)
    rounding[is_zero] = 8 * eps * largest
    return np.maximum(allowed, rounding, out=rounding)


def wide_enough(values: np.ndarray) -> np.dtype:
    """A type in which these values and their differences are exact, or as good as."""
    return np.promote_types(values.dtype, np.float32)


def _magnitudes(values: np.ndarray) -> np.ndarray:
    size = np.zeros(values.shape, wide_enough(values))
    return np.abs(values, out=size, where=np.isfinite(values))


def _smallest_scale(size: np.ndarray) -> float:
    """The largest magnitude of the smallest quantity among them."""
    # A mask counts once, however many values it covers.
    distinct = np.unique(size.flat[:: 1 + 2 * (size.size // (2 * _SAMPLE))]).astype(np.float64)
    if not (distinct := distinct[distinct > 0]).size:
        return 0.0
    gaps = np.flatnonzero(distinct[1:] / _GAP > distinct[:-1])
    # Of normal values, a tenth lie within 1/8 of the deviation, and the largest near 4 times it.
    return float(min(distinct[gaps[0] if gaps.size else -1], 32 * distinct[len(distinct) // 10]))
