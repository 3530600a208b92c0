"""Summarize any amount of data in fixed memory, and find the range that errs least on it."""

import math

import numpy as np

_BINS = 8192
_CANDIDATES = 200
# Values are counted this many at a time, so that the temporaries stay in the cache.
_CHUNK = 2**16


class Histogram:
    """Bins over [-reach, reach]. The reach is a power of two, so that bins merge exactly."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS)
        self._reach = 0.0
        self._low = self._high = 0.0

    def add(self, x: np.ndarray) -> None:
        if x.size == 0:
            return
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
        for start in range(0, x.size, _CHUNK):
            part = x[start : start + _CHUNK]
            bins = (part * first * second + _BINS // 2).astype(np.intp)
            counts = np.bincount(bins, minlength=_BINS + 1)
            self._counts += counts[:-1]
            self._counts[-1] += counts[-1]
            # Zero is on every grid, so it adds no error.
            self._counts[_BINS // 2] -= np.count_nonzero(part == 0)

    def percentile_range(self, percentile: float) -> np.ndarray:
        """The bounds, around zero, that each keep this share of the values other than zero."""
        if self._reach == 0:
            return np.array([0, 1], np.float32)
        spare = (1 - percentile / 100) * self._counts.sum()
        below, above = (
            self._reach * (1 - 2 * np.count_nonzero(side.cumsum() <= spare) / _BINS)
            for side in (self._counts, self._counts[::-1])
        )
        bounds = min(max(-below, self._low), 0), max(min(above, self._high), 0)
        return np.array(bounds, np.float32)

    def least_error_range(self, max_code: int, power: float = 2) -> np.ndarray:
        """The bounds, around zero, with the least mean error to this power. 2 is MSE."""
        if math.isinf(power) or self._reach == 0:
            return self.percentile_range(100)
        centres = (np.arange(_BINS) + 0.5) * (2 / _BINS) - 1
        centres, counts = centres[self._counts > 0] * self._reach, self._counts[self._counts > 0]
        shares = np.linspace(1, 1 / _CANDIDATES, _CANDIDATES)[:, None]
        lows, highs = self._low * shares, self._high * shares
        # For each bound, the error of the values that it clips, and their count.
        errors, clipped = [], []
        for side, beyond in ((centres < 0, np.negative), (centres > 0, np.positive)):
            bounds = lows if beyond is np.negative else highs
            distances = beyond(centres[side] - bounds).clip(min=0)
            errors.append(np.square(distances) ** (power / 2) @ counts[side])
            clipped.append((distances > 0) @ counts[side])
        kept = counts.sum() - np.add.outer(*clipped)
        rounding = kept * ((highs.T - lows) / (2 * max_code)) ** power / (power + 1)
        row, column = divmod(int((np.add.outer(*errors) + rounding).argmin()), _CANDIDATES)
        return np.concatenate([lows[row], highs[column]]).astype(np.float32)
