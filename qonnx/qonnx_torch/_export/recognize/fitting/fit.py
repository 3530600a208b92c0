"""Split a step function into the user's own arithmetic and a Q/DQ pair that changes no bit of it.

x -> head -> Q -> codes -> DQ -> tail -> y

The head and the tail are what is left of the user's arithmetic. Usually that is nothing.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qonnx_core.scheme.arithmetic import Arithmetic, StepFunction
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.term import BOOL, FLOAT, LEVEL, Term, X, cast
from qonnx_torch._export.recognize.fitting.levels import fit_levels, make_grid, near
from qonnx_torch._export.recognize.fitting.step_function import NoGrid, find_step_function
from qonnx_torch._export.recognize.symbolic.intervals import bounds
from qonnx_torch._export.recognize.symbolic.straight_through import noisy_before_rounding

# How far rounding errors can move a threshold, as a share of the range.
_TOLERANCE = 2.0**-19


def fit(term: Term, step_function: StepFunction, axis: int | None) -> Arithmetic:
    """`axis` is the source's own, counted from the front."""
    hints = term.constants()
    levels, codes = fit_levels(step_function.value, hints)
    spacing = _threshold_spacing(step_function, codes, levels)
    head, entry = next(
        (
            (head.as_written(), entry)
            for head, entry in _entries(term, step_function, codes, spacing)
            if _gives_codes(head, entry, step_function, codes)
        ),
        (term.as_written(), levels),
    )
    tail, exit = _exit(term, step_function, codes) or (None, levels)
    grid = levels if spacing is None else _nominal(levels, *spacing, entry, head is X)
    grid, entry, exit = (
        g if g.axis is None else replace(g, axis=axis) for g in (grid, entry, exit)
    )
    return Arithmetic(grid, spacing is not None, step_function, axis, head, entry, tail, exit)


def _threshold_spacing(
    step_function: StepFunction, codes: np.ndarray, levels: Grid
) -> tuple[np.ndarray, np.ndarray] | None:
    """The first threshold of each channel and the step to the next, if they are evenly spaced."""
    steps = np.diff(codes)
    if not np.isin(steps, (0, 1)).all() or (steps.sum(axis=1) != levels.max_code).any():
        return None
    thresholds = step_function.first[:, 1:][steps == 1].reshape(len(codes), -1).astype(np.float64)
    first, last = thresholds[:, 0], thresholds[:, -1]
    # One scale for all channels lets the next layer run in integers, so the rest stays a head.
    if levels.axis is None and np.ptp(thresholds, axis=0).any():
        return None
    if levels.max_code == 1:
        return first, levels.level_scale + 0 * first
    span = last - first
    errors = np.abs(thresholds - np.linspace(first, last, levels.max_code, axis=1)).max(axis=1)
    # `sign` has two thresholds with nothing but zero between them.
    if (errors > _TOLERANCE * span).any() or (span < 2.0**-100).any():
        return None
    return first, span / (levels.max_code - 1)


def _entries(
    term: Term,
    step_function: StepFunction,
    codes: np.ndarray,
    spacing: tuple[np.ndarray, np.ndarray] | None,
) -> Iterator[tuple[Term, Grid]]:
    """Ways to reach the codes, with the least of the user's arithmetic first."""
    max_code, hints = int(codes.max()), term.constants()
    # Rounding errors before the rounding step can change a code, so the file must repeat them.
    noisy = set(noisy_before_rounding(term))
    if spacing is not None and not noisy:
        first, step = spacing
        within = 4 * _TOLERANCE * max_code * float(step.max())
        for rounding in (Rounding.HALF_EVEN, Rounding.FLOOR, Rounding.HALF_UP):
            low = first - step * (1 if rounding is Rounding.FLOOR else 0.5)
            qmin = round(low[0] / step[0]) if rounding is Rounding.HALF_EVEN else 0
            for scale in near(step, hints):
                yield X, make_grid(scale, np.zeros(()), rounding, qmin, max_code)
                for offset in near(low, hints, within):
                    yield X, make_grid(scale, offset, rounding, 0, max_code)
    for part in term.parts:
        if part.value is None and part.dtype == FLOAT and noisy.issubset(part.parts):
            # Read code 0 next to its threshold: further out, `part` may not be clamped yet.
            lowest = codes[0].argmin()
            value = float(
                part((step_function.first if lowest else step_function.last)[:1, lowest])[0]
            )
            if abs(value) < 2**20:
                for qmin in dict.fromkeys(
                    (int(np.floor(value)), int(np.ceil(value)) - 1, round(value))
                ):
                    yield (
                        part,
                        make_grid(np.ones(()), np.zeros(()), Rounding.HALF_EVEN, qmin, max_code),
                    )
                for rounding in (Rounding.FLOOR, Rounding.HALF_UP):
                    yield part, make_grid(np.ones(()), np.zeros(()), rounding, 0, max_code)


def _gives_codes(head: Term, entry: Grid, step_function: StepFunction, codes: np.ndarray) -> bool:
    """`entry` never decreases, so the right code at both ends of a step proves the whole step."""
    if not 0 <= -entry.qmin <= np.iinfo(entry.code_type).max:
        return False
    ends = bounds(head, step_function.first, step_function.last, step_function.channel)
    return all(not np.isnan(end).any() and (entry.codes(end) == codes).all() for end in ends)


def _exit(term: Term, step_function: StepFunction, codes: np.ndarray) -> tuple[Term, Grid] | None:
    """The last part of `term` whose bits a DQ can give, and the rest of `term` after it."""
    for part in reversed(term.parts):
        if part.value is not None or not part.is_discrete:
            continue
        tail = term.replace({part: cast(LEVEL, part.dtype)})
        if X in tail.idealized().parts or not part.as_written().is_discrete:
            continue
        values = part(step_function.first, step_function.channel)
        if part.dtype == BOOL or (values != part(step_function.last, step_function.channel)).any():
            continue
        with contextlib.suppress(NoGrid):
            grid, own_codes = fit_levels(values, part.constants())
            is_exact = (own_codes == codes).all() and (grid.levels(codes) == values).all()
            if is_exact and (part is term or _is_flat(part, step_function)):
                return tail, grid
    return None


def _is_flat(term: Term, step_function: StepFunction) -> bool:
    """Whether `term` is constant on each step."""
    if np.array_equal(
        *bounds(term, step_function.first, step_function.last, step_function.channel)
    ):
        return True
    own = find_step_function(term, (step_function.first[0, 0], step_function.last[0, -1])).first
    return own.shape[1] == step_function.first.shape[1] and bool((own == step_function.first).all())


def _nominal(levels: Grid, first: np.ndarray, step: np.ndarray, entry: Grid, direct: bool) -> Grid:
    step = next(near(step, [entry.scale, levels.level_scale] if direct else [levels.level_scale]))
    half = 1 if entry.rounding is Rounding.FLOOR else 0.5
    offset = first - (levels.qmin + half) * step
    for simple in (0, levels.level_offset):
        if (np.abs(offset - simple) <= _TOLERANCE * levels.max_code * step).all():
            offset = simple + 0 * offset
            break
    own = make_grid(step, offset, entry.rounding, levels.qmin, levels.max_code)
    arrays = np.broadcast_arrays(own.scale, own.offset, levels.level_scale, levels.level_offset)
    scale, offset, level_scale, level_offset = (array.copy() for array in arrays)
    axis = 0 if scale.ndim else None
    return Grid(scale, offset, own.rounding, own.qmin, own.qmax, level_scale, level_offset, axis)
