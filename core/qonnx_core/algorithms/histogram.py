"""Summarize any amount of data in fixed memory, and find the range that errs least on it."""

import copy
import math

import numpy as np

_BINS = 8192
# The bounds to try, as shares of the extremes.
_SHARES = np.geomspace(1, 1 / 256, 160)


class Histogram:
    """Bins over [-reach, reach]. The reach is a power of two, so that bins merge exactly."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS)
        self._reach = 0.0
        self._low = self._high = 0.0

    def add(self, x: np.ndarray, weight: float = 1) -> None:
        """Each value stands for `weight` of them."""
        x = x.ravel("K")
        self._low, self._high = min(self._low, float(x.min())), max(self._high, float(x.max()))
        if (largest := max(-self._low, self._high)) == 0:
            return
        self._reach = self._reach or 2.0 ** math.ceil(math.log2(largest))
        while self._reach < largest:
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(1), _BINS // 4)
            self._reach *= 2
        exponent = round(math.log2(_BINS / 2 / self._reach))
        # One factor could overflow a float32, and np.ldexp is slow without AVX-512.
        first, second = 2.0 ** (exponent // 2), 2.0 ** (exponent - exponent // 2)
        bins = (x * first * second + _BINS // 2).astype(np.intp)
        counts = np.bincount(bins, minlength=_BINS + 1)
        counts[-2] += counts[-1]
        # Zero is on every grid, so it adds no error.
        counts[_BINS // 2] -= np.count_nonzero(x == 0)
        self._counts = self._counts + weight * counts[:-1]

    def including(self, x: np.ndarray, weight: float) -> "Histogram":
        (more := copy.copy(self)).add(x, weight)
        return more

    def percentile_range(self, percentile: float) -> np.ndarray:
        """The bounds, around zero, that each keep this share of the values other than zero."""
        spare = (1 - percentile / 100) * self._counts.sum()
        below, above = (
            self._reach * (1 - 2 * np.count_nonzero(side.cumsum() <= spare) / _BINS)
            for side in (self._counts, self._counts[::-1])
        )
        bounds = min(max(-below, self._low), 0), max(min(above, self._high), 0)
        return np.array(bounds, np.float32)

    def least_error_range(self, max_code: int) -> np.ndarray:
        """The bounds, around zero, with the least mean squared error."""
        centres = ((np.arange(_BINS) + 0.5) * (2 / _BINS) - 1) * self._reach
        lows, highs = self._low * _SHARES, self._high * _SHARES
        # For each bound, the error of the values that it clips, and their count.
        errors, clipped = [], []
        for counts, bounds in ((self._counts[::-1], -lows), (self._counts, highs)):
            beyond = np.searchsorted(centres, bounds, "right")
            # The sums of the values' powers, from each bin on.
            count, total, squares = (
                np.append(np.cumsum((counts * centres**n)[::-1])[::-1], 0)[beyond] for n in range(3)
            )
            errors.append(squares - 2 * bounds * total + bounds**2 * count)
            clipped.append(count)
        kept = self._counts.sum() - np.add.outer(*clipped)
        rounding = kept * np.square(np.add.outer(-lows, highs) / max_code) / 12
        row, column = divmod(int((np.add.outer(*errors) + rounding).argmin()), len(_SHARES))
        return np.array([lows[row], highs[column]], np.float32)
