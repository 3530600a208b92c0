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

    def best_range(self, top: int) -> Tensor:
        """The bounds, around zero, with the least squared error on `top + 1` levels."""
        if self._reach == 0:
            return torch.tensor([0.0, 1.0])
        centres = (torch.arange(_BINS, dtype=torch.float64) + 0.5) * (2 / _BINS) - 1
        centres *= self._reach
        shares = torch.linspace(1, 1 / _CANDIDATES, _CANDIDATES, dtype=torch.float64)[:, None]
        lows, highs = self._low * shares, self._high * shares
        below, above = (lows - centres).relu(), (centres - highs).relu()
        clipping = (below**2 @ self._counts)[:, None] + above**2 @ self._counts
        clipped = (below.sign() @ self._counts)[:, None] + above.sign() @ self._counts
        rounding = (self._counts.sum() - clipped) * ((highs.T - lows) / top) ** 2 / 12
        row, column = divmod(int((clipping + rounding).argmin()), _CANDIDATES)
        return torch.cat([lows[row], highs[column]]).float()
