"""The quantizers of a captured graph, and the operator that marks their places."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from qonnx_runtime._grid import Grid


@dataclass(frozen=True, eq=False)
class ActivationQuantizer:
    name: str
    # The user's source line, "" if unknown. None for a quantizer of ours or PyTorch's.
    line: str | None
    grid: Grid
    is_pact: bool


@dataclass(frozen=True, eq=False)
class Affine:
    """`(codes - zero_point) * scale`. Both broadcast, or cover blocks along the last axis."""

    scale: np.ndarray
    zero_point: np.ndarray
    block: int = 0

    def spread(self, numbers: np.ndarray) -> np.ndarray:
        return numbers.repeat(self.block, axis=-1) if self.block else numbers

    def levels(self, codes: np.ndarray) -> np.ndarray:
        return (codes.astype(np.float32) - self.spread(self.zero_point)) * self.spread(self.scale)


@dataclass(frozen=True, eq=False)
class WeightQuantizer:
    """A constant that lies on a grid."""

    name: str
    line: str | None
    grid: Grid
    codes: np.ndarray
    values: np.ndarray
    # Set where the grid gives other last bits than these, or has the codes alone.
    affine: Affine | None = None

    @property
    def has_blocks(self) -> bool:
        return self.affine is not None and self.affine.block > 0

    @cached_property
    def is_half(self) -> bool:
        """Whether its values are the levels as float16 rounds them, which no kernel can follow."""
        start = self.values.ravel()[:4096]
        with np.errstate(over="ignore"):
            if (start.astype(np.float16) != start).any():
                return False
            levels = self.grid.levels(self.codes)
            return bool(
                (levels != self.values).any() and (levels.astype(np.float16) == self.values).all()
            )


@dataclass(frozen=True, eq=False)
class RoundingStep:
    """A step of the user's own arithmetic, whose result can flip on the last bit of its input."""

    name: str


Quantizer = ActivationQuantizer | WeightQuantizer | RoundingStep


@torch.library.custom_op("qonnx_toolchain::mark", mutates_args=())
def _mark(x: Tensor, index: int) -> Tensor:
    """Stands for the quantizer with this index. `record` gives it its meaning, not PyTorch."""
    return x.clone()


@_mark.register_fake
def _(x: Tensor, index: int) -> Tensor:
    return torch.empty_like(x)


MARK = torch.ops.qonnx_toolchain.mark.default


class Names:
    """Hands out each name once."""

    def __init__(self) -> None:
        self._next: dict[str, int] = {}

    def unique(self, *parts: str) -> str:
        name = stem = ".".join(filter(None, parts))
        while name in self._next:
            name = f"{stem}_{self._next[stem]}"
            self._next[stem] += 1
        self._next[name] = 1
        return name
