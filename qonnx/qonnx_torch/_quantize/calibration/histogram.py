"""Summarize any amount of data in fixed memory, and find the range that errs least on it."""

import math

import torch
from torch import Tensor

_BINS = 8192
_CANDIDATES = 200
# histc counts in the type of its input.
_EXACT_IN_FLOAT32 = 2**24


class Histogram:
    """Bins over [-reach, reach]. The reach is a power of two, so that bins merge exactly."""

    def __init__(self) -> None:
        self._counts = torch.zeros(_BINS, dtype=torch.float64)
        self._reach = 0.0
        self._low = self._high = 0.0

    def add(self, x: Tensor) -> bool:
        """Count `x`, unless it holds NaN or infinity."""
        if x.numel() == 0:
            return True
        x = x.detach().float().flatten()
        low, high = (float(bound) for bound in x.aminmax())
        if not math.isfinite(high - low):
            return False
        self._low, self._high = min(self._low, low), max(self._high, high)
        if (largest := max(-self._low, self._high)) == 0:
            return True
        self._reach = self._reach or 2.0 ** math.ceil(math.log2(largest))
        while self._reach < largest:
            merged = self._counts.reshape(-1, 2).sum(1)
            self._counts = torch.nn.functional.pad(merged, (_BINS // 4, _BINS // 4))
            self._reach *= 2
        for part in x.split(_EXACT_IN_FLOAT32):
            self._counts += torch.histc(part / self._reach, _BINS, -1, 1).cpu()
        # Zero is on every grid, so it adds no error.
        self._counts[_BINS // 2] -= x.numel() - int(x.count_nonzero())
        return True

    def between(self, percentile: float) -> Tensor:
        """The bounds, around zero, that each keep this share of the values other than zero."""
        if self._reach == 0:
            return torch.tensor([0.0, 1.0])
        spare = (1 - percentile / 100) * self._counts.sum()
        cut = [
            int((side.cumsum(0) <= spare).sum()) for side in (self._counts, self._counts.flip(0))
        ]
        low, high = (
            sign * self._reach * (1 - 2 * n / _BINS) for sign, n in zip((-1, 1), cut, strict=True)
        )
        return torch.tensor([min(max(low, self._low), 0), max(min(high, self._high), 0)])

    def best_range(self, top: int, power: float = 2) -> Tensor:
        """The bounds, around zero, that err least on `top + 1` levels, in this norm."""
        if math.isinf(power):
            return self.between(100)
        if self._reach == 0:
            return torch.tensor([0.0, 1.0])
        centres = (torch.arange(_BINS, dtype=torch.float64) + 0.5) * (2 / _BINS) - 1
        centres, counts = centres[self._counts > 0] * self._reach, self._counts[self._counts > 0]
        shares = torch.linspace(1, 1 / _CANDIDATES, _CANDIDATES, dtype=torch.float64)[:, None]
        lows, highs = self._low * shares, self._high * shares
        below, above = (lows - centres).relu(), (centres - highs).relu()
        clipping = (below**power @ counts)[:, None] + above**power @ counts
        clipped = (below.sign() @ counts)[:, None] + above.sign() @ counts
        rounding = (counts.sum() - clipped) * ((highs.T - lows) / (2 * top)) ** power / (power + 1)
        row, column = divmod(int((clipping + rounding).argmin()), _CANDIDATES)
        return torch.cat([lows[row], highs[column]]).float()
