"""What PyTorch computed on one set of inputs, as NumPy arrays."""

import zlib
from dataclasses import dataclass

import numpy as np

from qonnx_runtime._grid import Grid, Rounding

# How far float32 sums taken in another order may drift, as a share of a tensor's largest value.
FLOAT_NOISE = 2.0**-15


@dataclass(frozen=True)
class Tap:
    """The result of one rounding step, and how close each value came to rounding otherwise."""

    codes: np.ndarray
    margins: np.ndarray  # distance to the nearest threshold, in steps
    noise: float  # the margin, in steps, that float noise can cross
    grid: Grid | None = None
    largest_flip: int = 1

    @classmethod
    def of_grid(cls, grid: Grid, x: np.ndarray) -> "Tap":
        # Clipped values are far from every threshold, and outliers must not loosen the check.
        reach = 16 * (grid.top + 1)
        steps = np.clip(grid.positions(x), -reach, reach)
        noise = FLOAT_NOISE * max(float(np.abs(steps).max(initial=0)), grid.top)
        if grid.rounding is not Rounding.FLOOR:
            steps = steps + np.float32(0.5)
        thresholds = np.clip(np.rint(steps), grid.qmin + 1, grid.qmax)
        margins = np.minimum(np.abs(steps - thresholds), 1).astype(np.float16)
        return cls(grid.codes(x), margins, noise, grid)


@dataclass(frozen=True)
class WeightCodes:
    grid: Grid
    shape: tuple[int, ...]
    # For each axis that a file may scale along, a hash of each slice.
    row_hashes: dict[int, np.ndarray]

    @classmethod
    def of(cls, grid: Grid, codes: np.ndarray) -> "WeightCodes":
        axes = {0, grid.axis or 0, 1 if codes.ndim == 2 else 0}
        return cls(grid, codes.shape, {axis: hash_rows(as_rows(codes, axis)) for axis in axes})


@dataclass(frozen=True)
class Record:
    inputs: list[np.ndarray]
    taps: dict[str, Tap]
    weights: dict[str, WeightCodes]
    outputs: list[np.ndarray]


def as_rows(array: np.ndarray, axis: int) -> np.ndarray:
    array = np.moveaxis(np.atleast_1d(array), axis, 0)
    return array.reshape(len(array), -1)


def hash_rows(rows: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(row) for row in rows.astype("<i4", order="C")], np.uint32)
