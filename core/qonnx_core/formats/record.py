"""What PyTorch computed on one set of inputs, as NumPy arrays."""

import itertools
import zlib
from dataclasses import dataclass

import numpy as np

from qonnx_core.scheme.grid import Grid, Rounding

# How far float32 sums taken in another order may drift, as a share of a tensor's largest value.
FLOAT_NOISE = 2.0**-15
_BINS = 64
# A mask, such as -1e9, is at least this large, and lies this many octaves beyond all other values.
_SMALLEST_MASK, _MASK_OCTAVES = 1000.0, 7


def largest_unmasked(x: np.ndarray) -> float:
    """The largest finite magnitude, apart from masks, which say nothing about float noise."""
    largest = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    if largest < _SMALLEST_MASK:
        return largest
    size = np.abs(x[np.isfinite(x) & (x != 0)])
    exponents = np.frexp(size)[1]
    lowest = exponents.min(initial=0)
    octaves = np.flatnonzero(np.bincount(exponents - lowest)) + lowest
    for below, above in itertools.pairwise(octaves.tolist()):
        # Beside large values, tiny ones are zeros that float noise has moved.
        is_noise = below <= -10
        if above - below >= _MASK_OCTAVES and above > np.log2(_SMALLEST_MASK) and not is_noise:
            return float(size[exponents <= below].max())
    return float(size.max(initial=0))


@dataclass(frozen=True)
class RecordedActivation:
    """The result of one rounding step, and how close each value came to rounding otherwise."""

    codes: np.ndarray
    margins: np.ndarray  # distance to the nearest threshold, in steps
    noise: float  # the margin, in steps, that float noise can cross
    grid: Grid | None = None
    largest_flip: int = 1
    has_nan: bool = False
    clipped: float | None = None
    # Shares of the values, over twice the grid's range.
    histogram: tuple[float, ...] = ()

    @property
    def is_ranking(self) -> bool:
        return self.largest_flip == 0

    @classmethod
    def of_ranking(cls, indices: np.ndarray) -> "RecordedActivation":
        """No index is near another. The scores that they pick decide whether they may differ."""
        return cls(indices, np.zeros(indices.shape, np.float16), noise=0.0, largest_flip=0)

    @classmethod
    def of_blocks(cls, steps: np.ndarray) -> "RecordedActivation":
        """For the steps of an input that is rounded in blocks."""
        has_nan, steps = bool(np.isnan(steps).any()), np.nan_to_num(steps)
        codes = np.rint(steps)
        margins = (np.float32(0.5) - np.abs(steps - codes)).astype(np.float16)
        return cls(codes.astype(np.int8), margins, FLOAT_NOISE * 255, has_nan=has_nan)

    @classmethod
    def of_grid(cls, grid: Grid, x: np.ndarray) -> "RecordedActivation":
        # Clipped values are far from every threshold, and outliers must not loosen the check.
        reach = 16 * (grid.max_code + 1)
        steps = np.asarray(grid.positions(x))
        if has_nan := bool(np.isnan(steps.max(initial=0))):
            # onnxruntime gives it the lowest code.
            steps = np.nan_to_num(steps, nan=grid.qmin)
        noise = FLOAT_NOISE * max(min(largest_unmasked(steps), reach), grid.max_code)
        codes, histogram = grid.codes_at(steps), _histogram(grid, steps)
        if grid.rounding is not Rounding.FLOOR:
            steps += np.float32(0.5)
        clipped = np.count_nonzero(steps < grid.qmin) + np.count_nonzero(steps > grid.qmax + 1)
        steps -= np.rint(steps).clip(grid.qmin + 1, grid.qmax)
        margins = np.abs(steps, out=steps).clip(max=1).astype(np.float16)
        return cls(codes, margins, noise, grid, 1, has_nan, clipped / max(x.size, 1), histogram)


def _histogram(grid: Grid, steps: np.ndarray) -> tuple[float, ...]:
    # An odd stride meets every channel and column.
    sample = steps.flat[:: 1 + 2 * (steps.size // 2**15)]
    bins = ((sample - grid.qmin) / max(grid.max_code, 1) + 0.5) * (_BINS / 2)
    counts = np.bincount(bins.clip(0, _BINS - 1).astype(int), minlength=_BINS)
    return tuple(np.round(counts / max(len(sample), 1), 6).tolist())


@dataclass(frozen=True)
class WeightCodes:
    # None for a weight in another stored form. Its "codes" are the bits of its values.
    grid: Grid | None
    shape: tuple[int, ...]
    # For each axis that a file may scale along, a hash of each slice.
    row_hashes: dict[int, np.ndarray]

    @classmethod
    def of(cls, grid: Grid, codes: np.ndarray) -> "WeightCodes":
        # A matrix, or a transposed convolution, has its output channels along axis 1.
        has_two = codes.ndim == 2 or (codes.ndim == 4 and grid.axis is None)
        axes = {0, grid.axis or 0, int(has_two)}
        return cls(grid, codes.shape, {axis: hash_rows(as_rows(codes, axis)) for axis in axes})

    @classmethod
    def of_values(cls, values: np.ndarray) -> "WeightCodes":
        # Adding zero makes the two zeros one.
        bits = (as_rows(values, 0) + np.float32(0)).view(np.int32)
        return cls(None, values.shape, {0: hash_rows(bits)})


@dataclass(frozen=True)
class Record:
    inputs: list[np.ndarray]
    activations: dict[str, RecordedActivation]
    weights: dict[str, WeightCodes]
    outputs: list[np.ndarray]


def as_rows(array: np.ndarray, axis: int) -> np.ndarray:
    array = np.moveaxis(np.atleast_1d(array), axis, 0)
    return array.reshape(len(array), -1)


def hash_rows(rows: np.ndarray) -> np.ndarray:
    # Columns are turned into rows as bytes, which is quicker, and widened one by one.
    rows = np.ascontiguousarray(rows)
    return np.array([zlib.crc32(row.astype("<i4")) for row in rows], np.uint32)
