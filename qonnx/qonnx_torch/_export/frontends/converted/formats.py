"""What a quantized tensor has beyond its values."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from qonnx_torch._export.frontends.arithmetic import snap

_STORAGE = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Format:
    scale: float
    zero_point: int
    dtype: torch.dtype
    # Convolutions give this layout, and some kernels round ties otherwise on it.
    is_channels_last: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, quantized: Tensor) -> "Format":
        layout = _CHANNELS_LAST.get(quantized.ndim)
        is_last = layout is not None and quantized.is_contiguous(memory_format=layout)
        return cls(quantized.q_scale(), quantized.q_zero_point(), quantized.dtype, is_last)

    def snap(self, x: Tensor) -> Tensor:
        """`x` as this format holds it."""
        return self.steps(x) * self.scale

    def steps(self, x: Tensor) -> Tensor:
        limits = torch.iinfo(_STORAGE[self.dtype])
        return snap(x, self.scale, self.zero_point, limits.min, limits.max, level_scale=1)

    def codes(self, x: Tensor) -> Tensor:
        return (self.steps(x) + self.zero_point).to(_STORAGE[self.dtype])

    def quantize(self, x: Tensor) -> Tensor:
        if self.is_channels_last:
            x = x.contiguous(memory_format=_CHANNELS_LAST[x.ndim])
        return torch.quantize_per_tensor(x, self.scale, self.zero_point, self.dtype)
