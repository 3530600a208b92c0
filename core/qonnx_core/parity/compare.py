"""Judge one tensor of the file against its record."""

from dataclasses import replace

import numpy as np

from qonnx_core.formats.manifest import WeightEntry
from qonnx_core.formats.record import (
    RecordedActivation,
    WeightCodes,
    as_rows,
    hash_rows,
    largest_unmasked,
)
from qonnx_core.parity.report import Cause, LayerParity, Verdict
from qonnx_core.parity.tolerance import TOLERANCE, loose_tolerance, own_tolerance, wide_enough

# Shares of a tensor's codes. Chance puts far fewer than the first next to a threshold. Even where
# half of all values are exact ties, rounding errors alone move fewer than the second.
_MANY_CODES, _TOO_MANY_CODES = 0.03, 0.3
# Measured noise is a few random samples, each of which may have come out small.
_NOISE_MARGIN = 2


def compare_codes(
    name: str,
    actual: np.ndarray,
    recorded: RecordedActivation,
    bias_slack: float,
    spread: np.ndarray | float = 0.0,
) -> LayerParity:
    """Codes may differ by one step, and only where the value lay next to a threshold.

    `spread` is how far float noise was seen to move each code, which is allowed too.
    """
    row = _row_of(name, recorded)
    if actual.shape != recorded.codes.shape:
        return _other_shape(row, actual.shape, recorded.codes.shape)
    if recorded.has_nan:
        return row.failed(Cause.NAN, "PyTorch has NaN here")
    differs = actual != recorded.codes
    if not differs.any():
        return replace(row, differing=0.0, max_steps=0)
    steps = np.abs(actual[differs].astype(np.float64) - recorded.codes[differs])
    largest = int(steps.max()) if np.isfinite(steps).all() else None
    row = replace(row, differing=len(steps) / differs.size, max_steps=largest)
    # Margins are stored as float16.
    margins = recorded.margins[differs].astype(np.float64) * (1 - 2.0**-10)
    is_flip = steps <= recorded.largest_flip
    is_tie = is_flip & (margins <= recorded.noise)
    is_near = is_flip & (margins <= recorded.noise + bias_slack)
    is_noise = steps <= np.broadcast_to(spread, differs.shape)[differs]
    if count := np.count_nonzero(~(is_near | is_noise)):
        return row.failed(Cause.UNEXPLAINED, f"{count} codes differ away from any tie")
    cause = Cause.TIES if is_tie.all() else Cause.BIAS_ROUNDING if is_near.all() else Cause.NOISE
    return _weighed(replace(row, cause=cause), recorded, int(is_tie.sum()))


def _weighed(row: LayerParity, recorded: RecordedActivation, ties: int) -> LayerParity:
    """Each code has its excuse. But are they few?"""
    size = recorded.codes.size

    def exceeds(count: float, share: float) -> bool:
        # On a fine grid float noise spans much of a step, and in a small tensor chance counts.
        return count - 2 * np.sqrt(count) > max(share, 2 * recorded.noise) * size

    if not exceeds((row.differing or 0) * size, _MANY_CODES):
        return row
    detail = f"{row.differing:.0%} of the codes differ"
    if not exceeds(ties, _MANY_CODES):
        return replace(row, detail=detail)
    # The sign of a sum that should be zero is noise in every runtime, PyTorch included.
    is_graded = recorded.grid is not None and recorded.grid.max_code > 2
    if is_graded and exceeds(ties, _TOO_MANY_CODES):
        return row.failed(Cause.SYSTEMATIC_TIES, detail)
    return replace(row, cause=Cause.SYSTEMATIC_TIES, detail=detail)


def _row_of(name: str, recorded: RecordedActivation) -> LayerParity:
    if (grid := recorded.grid) is None:
        return LayerParity(name, "ranking" if recorded.is_ranking else "rounding", Verdict.PASS)
    low, high = grid.levels(np.array([0, grid.max_code])).tolist() if grid.axis is None else (0, 0)
    bounds = (low, high) if grid.axis is None else None
    look = {"clipped": recorded.clipped, "histogram": recorded.histogram, "bounds": bounds}
    return LayerParity(name, "activation", Verdict.PASS, **look)  # type: ignore[arg-type]


def compare_weight(entry: WeightEntry, stored: np.ndarray, expected: WeightCodes) -> LayerParity:
    row = LayerParity(entry.name, "weight", Verdict.PASS)
    stored = entry.in_pytorchs_form(stored)
    if stored.shape != expected.shape:
        return _other_shape(row, stored.shape, expected.shape)
    multiplier, shift = (a.reshape(-1, 1).astype(np.int32) for a in (entry.multiplier, entry.shift))
    codes = as_rows(stored, entry.axis).astype(np.int32) - shift
    differs = np.zeros(len(codes), bool)
    if (multiplier != 1).any():
        codes, rest = np.divmod(codes, np.where(multiplier, multiplier, 1))
        differs |= rest.any(axis=1)
    differs = (differs | (hash_rows(codes) != expected.row_hashes[entry.axis])) & (
        multiplier[:, 0] != 0
    )
    if differs.any():
        return changed_channels(row, differs)
    if expected.grid is None or not entry.grid.matches(expected.grid):
        return row.failed(Cause.SCALE)
    return replace(row, differing=0.0, max_steps=0)


def compare_decoded(name: str, values: np.ndarray, expected: WeightCodes) -> LayerParity:
    """For a weight in a small stored form, whose codes, scales and tables all go into `values`."""
    row = LayerParity(name, "weight", Verdict.PASS)
    if values.shape != expected.shape:
        return _other_shape(row, values.shape, expected.shape)
    differs = WeightCodes.of_values(values).row_hashes[0] != expected.row_hashes[0]
    return (
        changed_channels(row, differs)
        if differs.any()
        else replace(row, differing=0.0, max_steps=0)
    )


def changed_channels(row: LayerParity, differs: np.ndarray) -> LayerParity:
    detail = f"{differs.sum()} of {len(differs)} channels have other codes"
    return replace(row, differing=float(differs.mean())).failed(Cause.WEIGHTS, detail)


def compare_output(
    name: str, actual: np.ndarray, expected: np.ndarray, spread: np.ndarray | float | None = None
) -> LayerParity:
    """`spread` is how far float noise was seen to move each value. None makes the check looser."""
    row = LayerParity(name, "output", Verdict.PASS)
    if actual.shape != expected.shape:
        return _other_shape(row, actual.shape, expected.shape)
    if actual.dtype != expected.dtype:
        return row.failed(
            Cause.UNEXPLAINED, f"it is {actual.dtype}, and PyTorch's {expected.dtype}"
        )
    differs = actual != expected
    detail = "its values are not PyTorch's"
    if expected.dtype.kind == "f" and differs.any():
        if np.isnan(expected).any() or np.isnan(actual).any():
            where = "PyTorch" if np.isnan(expected).any() else "the file"
            return row.failed(Cause.NAN, f"{where} gives NaN on these inputs")
        if spread is None:
            allowed = loose_tolerance(expected)
        else:
            allowed = np.maximum(own_tolerance(expected), _NOISE_MARGIN * spread)
        errors = distances(actual, expected)
        is_visible = differs & (errors > np.maximum(loose_tolerance(expected), TOLERANCE))
        differs &= errors > allowed
        if is_visible.any() and not differs.any():
            # The file is right as written, but its user would not guess how loosely.
            detail = f"values differ by up to {errors[is_visible].max():.3g}"
            share = float(is_visible.mean())
            return replace(row, cause=Cause.NOISE, detail=detail, differing=share)
        worst = np.argmax(np.where(differs, errors, 0))
        detail = f"it has {actual.flat[worst]:.7g} where PyTorch has {expected.flat[worst]:.7g}"
    row = replace(row, differing=float(differs.sum() / max(actual.size, 1)))
    return row.failed(Cause.UNEXPLAINED, detail) if differs.any() else row


def largest_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float | None:
    """As a share of each output's range, masks aside."""
    errors = []
    for a, b in zip(actual, expected, strict=True):
        if a.shape != b.shape or b.dtype.kind not in "fiub":
            continue
        b = b.astype(wide_enough(b), copy=False)
        is_ordinary = np.abs(b) <= largest_unmasked(b)
        low = float(b.min(where=is_ordinary, initial=np.inf))
        if low < (high := float(b.max(where=is_ordinary, initial=-np.inf))):
            errors.append(float(distances(a, b).max(where=is_ordinary, initial=0)) / (high - low))
    return max(filter(np.isfinite, errors), default=None)


def distances(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.abs(np.subtract(actual, expected, dtype=wide_enough(expected)))


def _other_shape(
    row: LayerParity, actual: tuple[int, ...], expected: tuple[int, ...]
) -> LayerParity:
    detail = f"its shape is {list(actual)}, and PyTorch's is {list(expected)}"
    return row.failed(Cause.UNEXPLAINED, detail)
