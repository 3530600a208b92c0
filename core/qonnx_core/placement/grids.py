"""The `Grid` that a planned quantizer has for given bounds, or for a given weight.

A framework that trains needs these again with gradients, and is tested against this file.
"""

import dataclasses

import numpy as np

from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.saturation import INT16_MAX

# Keeps an empty range from dividing by zero.
SMALLEST_STEP = 2.0**-40
# SAWB (Choi et al., arXiv 1807.06964) clips at `a * rms(w) - b * mean(|w|)`. With these a and b
# for each bit width, that is close to the clip with the least squared error.
SAWB = {1: (0.0, 0.0), 2: (3.12, 2.064), 3: (7.509, 6.892), 4: (12.68, 12.80)}
# The step of a ternary weight over its mean size. That errs least on a normal distribution.
TERNARY_STEP = 1.5


def activation_grid(bounds: np.ndarray, max_code: int, symmetric: bool = False) -> Grid:
    """`max_code + 1` levels over `bounds`, such that zero is one of them.

    If `symmetric`, they also stay within int8 when they are counted from zero's code.
    """
    low, high = np.float32(min(bounds[0], 0)), np.float32(max(bounds[1], 0))
    scale = max((high - low) / np.float32(max_code), np.float32(SMALLEST_STEP))
    if symmetric:
        scale = max(scale, high / 127, -low / 128)
    qmin = round(float(low / scale))
    qmax = min(max_code + qmin, 127) if symmetric else max_code + qmin
    return Grid.of_scale(float(scale), -128 if symmetric and max_code == 255 else qmin, qmax)


def weight_grid(
    rows: np.ndarray,
    bits: int,
    saturating_code: int | None = None,
    group_size: int = 0,
    needs_zero: bool = False,
) -> Grid:
    """For rounding to nearest. `rows` has one for each output channel.

    With `saturating_code`, the sum of two codes times an input code up to that fits 16 bits.
    """
    half = 2 ** (bits - 1)
    if group_size:
        starts = np.arange(0, rows.shape[1], group_size)
        high, low = (side.reduceat(rows, starts, 1) for side in (np.maximum, np.minimum))
        return grid_with_step(np.maximum(high / (half - 1), -low / half), bits, group_size)
    largest = np.abs(rows).max(1)
    if bits in SAWB and not needs_zero:
        mean = np.abs(rows).mean(1, np.float64)
        rms = np.sqrt(np.square(rows, dtype=np.float64).mean(1))
        clip = np.maximum(SAWB[bits][0] * rms - SAWB[bits][1] * mean, mean).astype(np.float32)
        return grid_with_step(2 * np.minimum(clip, largest) / (2**bits - 1), bits)
    step = largest / (half - 1)
    if bits == 2:
        step = np.minimum(TERNARY_STEP * np.abs(rows).mean(1, np.float64).astype("f"), step)
    if saturating_code:
        pairs = np.maximum(two_largest(rows).sum(1), two_largest(-rows).sum(1))
        # Rounding can add a half to each of the two.
        step = np.maximum(step, pairs / (INT16_MAX // saturating_code - 0.99))
    return grid_with_step(step, bits, needs_zero=needs_zero)


def grid_with_step(
    step: np.ndarray, bits: int, group_size: int = 0, needs_zero: bool = False
) -> Grid:
    """Symmetric, so that a BatchNorm folds into the scale alone."""
    step, half = step.clip(min=SMALLEST_STEP).astype(np.float32), 2 ** (bits - 1)
    if group_size:
        return dataclasses.replace(Grid.of_scale(step, -half, half - 1, 1), block=group_size)
    if bits in SAWB and not needs_zero:
        # Without zero among them, all of the few levels are of use.
        low = -step * (half - 0.5)
        return Grid(step, low, Rounding.HALF_UP, 0, 2**bits - 1, step, low, 0)
    return Grid.of_scale(step, 1 - half, half - 1, 0)


def two_largest(rows: np.ndarray) -> np.ndarray:
    """Of each row, the second largest value and the largest, or 0 where that is more."""
    padded = np.pad(rows, ((0, 0), (0, 2)))
    return np.partition(padded, -2, axis=1)[:, -2:]


def rounded(grid: Grid, x: np.ndarray) -> np.ndarray:
    return grid.levels(grid.codes(x))
