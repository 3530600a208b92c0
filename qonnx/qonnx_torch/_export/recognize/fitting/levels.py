"""Fit a `Grid` to the values of a step function."""

from collections.abc import Iterator, Sequence

import numpy as np

from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_torch._export.recognize.fitting.step_function import NoGrid, Unbounded

# How far rounding errors can move a level, as a share of the largest one.
_TOLERANCE = 2.0**-21
UNEVEN = "its levels are not evenly spaced, and those of QDQ are. Use a uniform quantizer."


def fit_levels(values: np.ndarray, hints: Sequence[np.ndarray]) -> tuple[Grid, np.ndarray]:
    """A grid that rounds to the nearest of these levels, and the code of each.

    `values` has a row for each channel, and the grid's axis is 0 if they differ. `hints` are
    numbers that may give the levels to the last bit.
    """
    wide = values.astype(np.float64)
    low, high = wide.min(axis=1), wide.max(axis=1)
    slack = _TOLERANCE * np.maximum(-low, high)
    tops = (np.diff(np.sort(wide)) > 2 * slack[:, None]).sum(axis=1)
    if not (max_code := int(tops.max())):
        raise NoGrid("it gives one value only. Widen its range.")
    if max_code > 65535:
        raise Unbounded
    step = (high - low) / np.maximum(tops, 1)
    step = np.where(tops, step, step.max())
    positions = (wide - low[:, None]) / step[:, None]
    codes = np.rint(positions)
    if (np.abs(positions - codes) > np.minimum(slack / step, 0.25)[:, None]).any():
        raise NoGrid(UNEVEN)

    zero = np.rint(-low / step)
    has_zero = (np.abs(low + zero * step) <= slack).all() and (zero == zero[0]).all()
    forms = [(0, low)]
    if has_zero and 0 <= zero[0] <= max_code:
        forms.insert(0, (-int(zero[0]), 0 * low))
    grids = [
        make_grid(scale, offset, Rounding.HALF_EVEN, qmin, max_code)
        for qmin, offset in forms
        for scale in near(step, hints)
    ]
    exact = (
        grid
        for grid in grids
        if grid.zero_point == grids[0].zero_point and (grid.levels(codes) == values).all()
    )
    return next(exact, grids[0]), codes.astype(np.int64)


def near(
    estimate: np.ndarray, hints: Sequence[np.ndarray], within: float = 0
) -> Iterator[np.ndarray]:
    """The hints that are close to `estimate` whatever their sign, and then itself."""
    slack = within or 2.0**-20 * np.abs(estimate)
    for hint in hints:
        is_alike = hint.dtype.kind == "f" and hint.size in (1, estimate.size)
        if is_alike and (np.abs(np.abs(hint) - np.abs(estimate)) <= slack).all():
            yield np.copysign(hint, estimate)
    yield estimate


def make_grid(
    scale: np.ndarray, offset: np.ndarray, rounding: Rounding, qmin: int, max_code: int
) -> Grid:
    """With levels where its thresholds suggest, and with axis 0 if the channels differ."""
    scale, offset = (np.array(a, np.float32) for a in np.broadcast_arrays(scale, offset))
    axis = 0 if np.ptp(scale) or np.ptp(offset) else None
    if axis is None:
        scale, offset = np.array(scale.flat[0]), np.array(offset.flat[0])
    return Grid(scale, offset, rounding, qmin, qmin + max_code, scale, offset, axis)
