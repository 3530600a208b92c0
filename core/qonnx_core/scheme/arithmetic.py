"""A quantizer that was recognized in the user's own code."""

from dataclasses import dataclass

import numpy as np

from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.term import Term


@dataclass(frozen=True)
class StepFunction:
    """Arrays with a row for each channel. A row with fewer steps repeats its last one."""

    first: np.ndarray  # the least input of each step
    last: np.ndarray
    value: np.ndarray

    @property
    def channel(self) -> np.ndarray:
        return np.arange(len(self.value))[:, None]


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """A recognized quantizer. All its grids have the same codes."""

    # Thresholds and levels within rounding errors. If `is_even` is false, only the levels count.
    grid: Grid
    is_even: bool
    step_function: StepFunction
    # The axis along which the constants of the terms vary.
    axis: int | None
    # `entry.codes(head(x))` are the user's codes.
    head: Term
    entry: Grid
    # `tail`, with `exit.levels(codes)` as its LEVEL, is the user's result. None if nothing is.
    tail: Term | None
    exit: Grid

    def channel(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.axis is None:
            return np.zeros((), int)
        return np.arange(shape[self.axis]).reshape(-1, *[1] * (len(shape) - 1 - self.axis))

    def codes(self, x: np.ndarray) -> np.ndarray:
        return self.entry.codes(self.head(x, self.channel(x.shape)))
