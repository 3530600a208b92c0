"""What a quantized tensor has beyond its values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qonnx_torch._capture.stand_ins import snap

_STORAGE = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}


@dataclass(frozen=True)
class Format:
    scale: float
    zero_point: int
    dtype: torch.dtype

    @classmethod
    def of(cls, quantized: Tensor) -> "Format":
        return cls(quantized.q_scale(), quantized.q_zero_point(), quantized.dtype)

    def snap(self, x: Tensor, unit: float | None = None) -> Tensor:
        """`x` as this format holds it. `unit` is the size of a step in `x`, if not the scale."""
        return self.steps(x, unit) * self.scale

    def steps(self, x: Tensor, unit: float | None = None) -> Tensor:
        limits = torch.iinfo(_STORAGE[self.dtype])
        return snap(x, unit or self.scale, self.zero_point, limits.min, limits.max, level_scale=1)

    def codes(self, x: Tensor) -> Tensor:
        return (self.steps(x) + self.zero_point).to(_STORAGE[self.dtype])

    def quantize(self, x: Tensor) -> Tensor:
        return torch.quantize_per_tensor(x, self.scale, self.zero_point, self.dtype)
