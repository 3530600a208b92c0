"""The quantizers of a model, each with its name and its `Grid`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qonnx_core.scheme.decoding import Decoding
from qonnx_core.scheme.grid import Grid

# The suffix of a recurrent cell whose sequences differ in length.
PACKED = "_packed"


@dataclass(frozen=True, eq=False)
class ActivationQuantizer:
    name: str
    # The user's source line, "" if unknown. None for a quantizer of ours or PyTorch's.
    line: str | None
    grid: Grid
    is_pact: bool


@dataclass(frozen=True, eq=False)
class WeightQuantizer:
    """A constant that lies on a grid."""

    name: str
    line: str | None
    grid: Grid
    codes: np.ndarray
    values: np.ndarray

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
class EncodedWeight:
    """A weight that no integer kernel takes, such as FP8 or a codebook, in a small stored form."""

    name: str
    line: str
    decoding: Decoding
    description: str


@dataclass(frozen=True, eq=False)
class Float8Quantizer:
    name: str
    line: str
    grid: Grid
    # Otherwise a value beyond its range becomes NaN or infinite.
    saturates: bool


@dataclass(frozen=True, eq=False)
class RoundingStep:
    """A step of the user's own arithmetic, whose result can flip on the last bit of its input."""

    name: str


Quantizer = ActivationQuantizer | Float8Quantizer | WeightQuantizer | EncodedWeight | RoundingStep


# PyTorch's kernels use no finer scale.
SMALLEST_SCALE = 6.1e-5
