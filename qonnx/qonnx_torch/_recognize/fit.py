"""Split a staircase into the user's own arithmetic and a Q/DQ pair that changes no bit of it.

x -> head -> Q -> codes -> DQ -> tail -> y
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qonnx_runtime._grid import Grid, Rounding
from qonnx_torch._recognize.intervals import bounds
from qonnx_torch._recognize.levels import fit_levels, make_grid, near
from qonnx_torch._recognize.stairs import NoGrid, Stairs, find_stairs
from qonnx_torch._recognize.straight_through import noisy_before_rounding
from qonnx_torch._recognize.term import BOOL, FLOAT, LEVEL, Term, X, cast

# How far rounding errors can move a threshold, as a share of the range.
_TOLERANCE = 2.0**-19


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """A recognized quantizer. All its grids have the same codes."""

    # Thresholds and levels within rounding errors. If `is_even` is false, only the levels count.
    grid: Grid
    is_even: bool
    stairs: Stairs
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


def fit(term: Term, stairs: Stairs, axis: int | None) -> Arithmetic:
    """`axis` is the source's own, counted from the front."""
    hints = term.constants()
    levels, codes = fit_levels(stairs.value, hints)
    spacing = _threshold_spacing(stairs, codes, levels)
    head, entry = next(
        (
            (head.as_written(), entry)
            for head, entry in _entries(term, stairs, codes, spacing)
            if _gives_codes(head, entry, stairs, codes)
        ),
        (term.as_written(), levels),
    )
    tail, exit = _exit(term, stairs, codes) or (None, levels)
    grid = levels if spacing is None else _nominal(levels, *spacing, entry, head is X)
    grid, entry, exit = (
        g if g.axis is None else replace(g, axis=axis) for g in (grid, entry, exit)
    )
    return Arithmetic(grid, spacing is not None, stairs, axis, head, entry, tail, exit)


def _threshold_spacing(
    stairs: Stairs, codes: np.ndarray, levels: Grid
) -> tuple[np.ndarray, np.ndarray] | None:
    """The first threshold of each channel and the step to the next, if they are evenly spaced."""
    steps = np.diff(codes)
    if not np.isin(steps, (0, 1)).all() or (steps.sum(axis=1) != levels.top).any():
        return None
    thresholds = stairs.first[:, 1:][steps == 1].reshape(len(codes), -1).astype(np.float64)
    first, last = thresholds[:, 0], thresholds[:, -1]
    # One scale for all channels lets the next layer run in integers, so the rest stays a head.
    if levels.axis is None and np.ptp(thresholds, axis=0).any():
        return None
    if levels.top == 1:
        return first, levels.level_scale + 0 * first
    span = last - first
    errors = np.abs(thresholds - np.linspace(first, last, levels.top, axis=1)).max(axis=1)
    # `sign` has two thresholds with nothing but zero between them.
    if (errors > _TOLERANCE * span).any() or (span < 2.0**-100).any():
        return None
    return first, span / (levels.top - 1)


def _entries(
    term: Term, stairs: Stairs, codes: np.ndarray, spacing: tuple[np.ndarray, np.ndarray] | None
) -> Iterator[tuple[Term, Grid]]:
    """Ways to reach the codes, with the least of the user's arithmetic first."""
    top, hints = int(codes.max()), term.constants()
    # What was only idealized on the way to the rounding has to be computed as written.
    noisy = set(noisy_before_rounding(term))
    if spacing is not None and not noisy:
        first, step = spacing
        within = 4 * _TOLERANCE * top * float(step.max())
        for rounding in (Rounding.HALF_EVEN, Rounding.FLOOR, Rounding.HALF_UP):
            low = first - step * (1 if rounding is Rounding.FLOOR else 0.5)
            qmin = round(low[0] / step[0]) if rounding is Rounding.HALF_EVEN else 0
            for scale in near(step, hints):
                yield X, make_grid(scale, np.zeros(()), rounding, qmin, top)
                for offset in near(low, hints, within):
                    yield X, make_grid(scale, offset, rounding, 0, top)
    for part in term.parts:
        if part.value is None and part.dtype == FLOAT and noisy.issubset(part.parts):
            # The end of the lowest stair that faces the others is never clipped away.
            lowest = codes[0].argmin()
            value = float(part((stairs.first if lowest else stairs.last)[:1, lowest])[0])
            if abs(value) < 2**20:
                for qmin in dict.fromkeys(
                    (int(np.floor(value)), int(np.ceil(value)) - 1, round(value))
                ):
                    yield part, make_grid(np.ones(()), np.zeros(()), Rounding.HALF_EVEN, qmin, top)
                for rounding in (Rounding.FLOOR, Rounding.HALF_UP):
                    yield part, make_grid(np.ones(()), np.zeros(()), rounding, 0, top)


def _gives_codes(head: Term, entry: Grid, stairs: Stairs, codes: np.ndarray) -> bool:
    """A proof, since `entry` never decreases."""
    if not 0 <= -entry.qmin <= np.iinfo(entry.code_type).max:
        return False
    ends = bounds(head, stairs.first, stairs.last, stairs.channel)
    return all(not np.isnan(end).any() and (entry.codes(end) == codes).all() for end in ends)


def _exit(term: Term, stairs: Stairs, codes: np.ndarray) -> tuple[Term, Grid] | None:
    """The last part of `term` whose bits a DQ can give, and the rest of `term` after it."""
    for part in reversed(term.parts):
        if part.value is not None or not part.is_discrete:
            continue
        tail = term.replace({part: cast(LEVEL, part.dtype)})
        if X in tail.idealized().parts or not part.as_written().is_discrete:
            continue
        values = part(stairs.first, stairs.channel)
        if part.dtype == BOOL or (values != part(stairs.last, stairs.channel)).any():
            continue
        with contextlib.suppress(NoGrid):
            grid, own_codes = fit_levels(values, part.constants())
            is_exact = (own_codes == codes).all() and (grid.levels(codes) == values).all()
            if is_exact and (part is term or _is_flat(part, stairs)):
                return tail, grid
    return None


def _is_flat(term: Term, stairs: Stairs) -> bool:
    """Whether `term` is constant on each stair."""
    if np.array_equal(*bounds(term, stairs.first, stairs.last, stairs.channel)):
        return True
    own = find_stairs(term, (stairs.first[0, 0], stairs.last[0, -1])).first
    return own.shape[1] == stairs.first.shape[1] and bool((own == stairs.first).all())


def _nominal(levels: Grid, first: np.ndarray, step: np.ndarray, entry: Grid, direct: bool) -> Grid:
    step = next(near(step, [entry.scale, levels.level_scale] if direct else [levels.level_scale]))
    half = 1 if entry.rounding is Rounding.FLOOR else 0.5
    offset = first - (levels.qmin + half) * step
    for simple in (0, levels.level_offset):
        if (np.abs(offset - simple) <= _TOLERANCE * levels.top * step).all():
            offset = simple + 0 * offset
            break
    own = make_grid(step, offset, entry.rounding, levels.qmin, levels.top)
    arrays = np.broadcast_arrays(own.scale, own.offset, levels.level_scale, levels.level_offset)
    scale, offset, level_scale, level_offset = (array.copy() for array in arrays)
    axis = 0 if scale.ndim else None
    return Grid(scale, offset, own.rounding, own.qmin, own.qmax, level_scale, level_offset, axis)
