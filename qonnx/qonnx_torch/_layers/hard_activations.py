"""Piecewise linear gates. Each exports as one named node, and runs as one kernel in `Session`."""

import torch.nn.functional as F
from torch import Tensor, nn


class HardSigmoid(nn.Module):
    """`clamp(x + 3, 0, 6) / 6`."""

    def forward(self, x: Tensor) -> Tensor:
        return F.hardsigmoid(x)


class HardSwish(nn.Module):
    """`x * clamp(x + 3, 0, 6) / 6`."""

    def forward(self, x: Tensor) -> Tensor:
        return F.hardswish(x)
