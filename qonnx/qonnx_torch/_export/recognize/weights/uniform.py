"""Recover the grid of a weight from its values alone."""

from collections.abc import Iterator, Sequence

import numpy as np

from qonnx_core.formats.record import as_rows
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_torch._export.recognize.weights.lattice import Lattice, find_lattice

# How far a quantizer's own rounding errors move a weight, as a share of its channel's largest.
_TOLERANCE = 2.0**-20
# The same, if its range is much wider than its weights.
_WIDE_TOLERANCE = 2.0**-17
# The same, if it multiplies codes and scale in float16.
_FLOAT16_TOLERANCE = 2.0**-10
_FLOAT16_BITS, _BFLOAT16_BITS = 11, 8
# A grid is accepted if float weights would fit it by chance less than once in 2 to this power.
_EVIDENCE = 40


def recover_grid(
    weight: np.ndarray, axes: Sequence[int], was_rounded: bool
) -> tuple[Grid, np.ndarray] | None:
    """The grid, for the tensor or along one of `axes`, and the codes.

    A few numbers always lie on some grid. Unless the weight is known to have been rounded, it
    takes more of them than chance can explain.
    """
    if not weight.size or not np.isfinite(weight).all():
        return None
    searches = [(255, _TOLERANCE), (65535, _TOLERANCE)]
    if _fits_in(weight, _FLOAT16_BITS):
        searches.insert(1, (255, _FLOAT16_TOLERANCE))
    if was_rounded:
        searches.append((255, _WIDE_TOLERANCE))
    for most, tolerance in searches:
        for axis, rows, lattice in _lattices(weight, axes, most, tolerance):
            if not (was_rounded and rows.shape[1] > 2) and _evidence(rows, lattice) < _EVIDENCE:
                continue
            in_half = tolerance == _FLOAT16_TOLERANCE
            grid, codes = _as_grid(rows, lattice, axis, most, np.float16 if in_half else np.float32)
            moved = np.moveaxis(weight, axis or 0, 0)
            codes = np.moveaxis(codes.reshape(moved.shape), 0, axis or 0)
            if not in_half or (grid.levels(codes).astype(np.float16) == weight).all():
                return grid, codes
    return None


def _fits_in(values: np.ndarray, significant_bits: int) -> bool:
    return not (values.view(np.uint32) & (1 << 24 - significant_bits) - 1).any()


def _lattices(
    weight: np.ndarray, axes: Sequence[int], most: int, tolerance: float
) -> Iterator[tuple[int | None, np.ndarray, Lattice]]:
    # Integer kernels need zero on the grid.
    for through_zero in (True, False):
        for axis in (None, *axes):
            rows = weight.reshape(1, -1) if axis is None else as_rows(weight, axis)
            lattice = find_lattice(rows, most, through_zero, tolerance)
            if lattice is None or np.ptp(lattice.index, axis=1).max() > most:
                continue
            # One step for all channels may hide that some have its negative.
            is_whole = axis is None and not lattice.origin.any()
            if (
                not is_whole
                or not _negated(as_rows(lattice.index.reshape(weight.shape), axes[0])).any()
            ):
                yield axis, rows, lattice


def _evidence(rows: np.ndarray, lattice: Lattice) -> float:
    """Minus the binary logarithm of the chance that float weights fit this well."""
    columns = slice(None, None, max(1, rows.shape[1] // 4096))
    rows, index = rows[:, columns], lattice.index[:, columns]
    size = np.abs(rows).max(axis=1, keepdims=True)
    blur = 2 * _TOLERANCE * size + 0 * rows
    # Weights that were once stored in 16 bits lie on a grid for that reason alone.
    for bits in (_FLOAT16_BITS, _BFLOAT16_BITS):
        if _fits_in(rows, bits):
            blur = np.maximum(blur, np.spacing(np.abs(rows)) * 2 ** (24 - bits))
            blur = np.maximum(blur, 2.0**-24)
    with np.errstate(divide="ignore"):
        each = np.where(rows != 0, np.log2(lattice.step[:, None] / blur).clip(0, 20), 0)

    # Pruning and clustering repeat values too, so each level counts once.
    order = np.argsort(np.abs(index), axis=1)
    magnitude, each = (np.take_along_axis(a, order, axis=1) for a in (np.abs(index), each))
    each[:, 1:][np.diff(magnitude) == 0] = 0
    free = 1 + (lattice.origin != 0)
    searched = np.log2(magnitude[:, -1].clip(min=1))
    evidence = (each.sum(axis=1) - free * each.max(axis=1) - searched).sum()
    if np.ptp(index, axis=1).max() <= 3 and np.ptp(index, axis=1).any():
        # With four levels or fewer, the only evidence is how often they repeat.
        evidence += 4 * (np.count_nonzero(rows, axis=1) - 2).clip(min=0).sum()
    return float(evidence)


def _as_grid(
    rows: np.ndarray, lattice: Lattice, axis: int | None, most: int, dtype: type
) -> tuple[Grid, np.ndarray]:
    index, origin = lattice.index, lattice.origin
    step = _exact_step(rows, lattice, dtype) if not origin.any() else lattice.step
    if not origin.any() and (index & 1).all():
        # Odd integers only: a grid without zero.
        index, origin, step = index >> 1, step, 2 * step
    if axis is not None and not origin.any():
        flips = _negated(index)
        index, step = np.where(flips[:, None], -index, index), np.where(flips, -step, step)
    if np.ptp(index) > most:
        least = index.min(axis=1)
        index, origin = index - least[:, None], origin + least * step.astype(np.float64)
    qmin, qmax = int(index.min()), int(index.max())
    scale, offset = (np.array(a[0] if axis is None else a, np.float32) for a in (step, origin))
    grid = Grid(scale, offset, Rounding.HALF_EVEN, qmin, qmax, scale, offset, axis)
    return grid, (index - qmin).astype(grid.code_type)


def _negated(index: np.ndarray) -> np.ndarray:
    """The channels whose learned step went negative. Their -8 looks like an 8, and costs a bit."""
    end = int(index.max())
    has_top, has_bottom = index.max(axis=1) == end, index.min(axis=1) == -end
    is_spare = end in (2, 4, 8, 128) and index.min() == -end and not (has_top & has_bottom).any()
    return has_top & is_spare


def _exact_step(rows: np.ndarray, lattice: Lattice, dtype: type) -> np.ndarray:
    """Of the nearest values of this type, the one whose multiples are closest to the weights."""
    columns = slice(None, None, max(1, rows.shape[1] // 256))
    rows, index = rows[:, columns], lattice.index[:, columns].astype(np.float32)
    middle: np.ndarray = lattice.step.astype(dtype)
    steps = np.stack([middle, np.nextafter(middle, 0), np.nextafter(middle, np.inf)])
    misses = ((index * steps[:, :, None]).astype(dtype) != rows).sum(axis=2)
    return steps[misses.argmin(axis=0), np.arange(len(rows))].astype(np.float32)
