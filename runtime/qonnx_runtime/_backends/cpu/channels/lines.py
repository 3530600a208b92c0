"""Find a line for each channel that gives exactly its table of codes."""

from typing import NamedTuple

import numpy as np

_CODES = np.arange(256.0)
# Well inside what the kernel accepts.
_STEEPEST = 2.0**16


class Lines(NamedTuple):
    """clip(rint(fma(slope, code, offset)), least, most), in float32."""

    slopes: np.ndarray
    offsets: np.ndarray
    least: int
    most: int


def fit_lines(tables: np.ndarray) -> Lines | None:
    """For uint8 [channels, 256]. None unless every entry comes out right."""
    least, most = int(tables.min()), int(tables.max())
    slopes, offsets = np.empty((2, len(tables)), np.float32)
    # In blocks that stay in the cache.
    for first in range(0, len(tables), 128):
        part = slice(first, first + 128)
        rows = tables[part]
        low = np.where(rows > least, rows - 0.5, -np.inf)
        high = np.where(rows < most, rows + 0.5, np.inf)
        slopes[part] = _widest_slopes(rows, low, high)
        rise = slopes[part, None] * _CODES
        below, above = (low - rise).max(1), (high - rise).min(1)
        below = np.where(np.isfinite(below), below, np.minimum(above, most + 1) - 1)
        offsets[part] = (below + np.minimum(above, below + 1)) / 2
        real = (rise + offsets[part, None]).astype(np.float32)
        if not np.array_equal(np.rint(real).clip(least, most), rows):
            return None
    return Lines(slopes, offsets, least, most)


def _widest_slopes(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Those that leave the offset the most room between the bounds `low` and `high`.

    The room is concave in the slope, and piecewise linear. Its peak lies where the tangents on
    both sides meet, so a few such meetings find it.
    """
    slopes, pending = np.zeros(len(rows)), np.flatnonzero((rows != rows[:, :1]).any(1))
    low, high = low[pending], high[pending]

    def tangent(slope: np.ndarray) -> np.ndarray:
        """The room's height at slope 0, and its gradient."""
        rise, each = slope[:, None] * _CODES, np.arange(len(slope))
        floor, ceiling = (low - rise).argmax(1), (high - rise).argmin(1)
        return np.stack([high[each, ceiling] - low[each, floor], floor - ceiling])

    left, right = (tangent(np.full(len(pending), end)) for end in (-_STEEPEST, _STEEPEST))
    # A table that is one jump gains room for ever.
    slopes[pending] = np.where(right[1] >= 0, 512, -512)
    goes_on = (left[1] > 0) & (right[1] < 0)
    while goes_on.any():
        pending, low, high = pending[goes_on], low[goes_on], high[goes_on]
        left, right = left[:, goes_on], right[:, goes_on]
        slopes[pending] = meeting = (right[0] - left[0]) / (left[1] - right[1])
        found = tangent(meeting)
        goes_on = (found[1] < left[1]) & (found[1] > right[1]) & (found[1] != 0)
        left, right = np.where(found[1] > 0, found, left), np.where(found[1] > 0, right, found)
    return slopes
