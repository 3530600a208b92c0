"""Judge one tensor of the file against its record."""

from dataclasses import replace

import numpy as np

from qonnx_core.formats.manifest import WeightEntry
from qonnx_core.formats.record import RecordedActivation, WeightCodes, as_rows, hash_rows
from qonnx_core.parity.report import Cause, LayerParity, Verdict

# For float outputs, as a share of the largest. They may lie many float layers past a quantizer.
OUTPUT_TOLERANCE = 1e-4


def compare_codes(
    name: str, actual: np.ndarray, recorded: RecordedActivation, bias_slack: float
) -> LayerParity:
    """Codes may differ by one step, and only where the value lay next to a threshold."""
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
    explained = (steps <= recorded.largest_flip) & (margins <= recorded.noise + bias_slack)
    if not explained.all():
        return row.failed(Cause.UNEXPLAINED, f"{np.sum(~explained)} codes differ away from any tie")
    return replace(
        row, cause=Cause.TIES if (margins <= recorded.noise).all() else Cause.BIAS_ROUNDING
    )


def _row_of(name: str, recorded: RecordedActivation) -> LayerParity:
    if (grid := recorded.grid) is None:
        return LayerParity(name, "rounding", Verdict.PASS)
    low, high = grid.levels(np.array([0, grid.max_code])).tolist() if grid.axis is None else (0, 0)
    bounds = (low, high) if grid.axis is None else None
    look = {"clipped": recorded.clipped, "histogram": recorded.histogram, "bounds": bounds}
    return LayerParity(name, "activation", Verdict.PASS, **look)  # type: ignore[arg-type]


def compare_weight(entry: WeightEntry, stored: np.ndarray, expected: WeightCodes) -> LayerParity:
    row = LayerParity(entry.name, "weight", Verdict.PASS)
    stored = stored.T if entry.transposed else stored
    if entry.halved and stored.ndim > 2 and stored.shape[2] % 2 == 0:
        stored = stored[:, :, ::2].astype(np.int32) + stored[:, :, 1::2]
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
    if not entry.grid.matches(expected.grid):
        return row.failed(Cause.SCALE)
    return replace(row, differing=0.0, max_steps=0)


def changed_channels(row: LayerParity, differs: np.ndarray) -> LayerParity:
    detail = f"{differs.sum()} of {len(differs)} channels have other codes"
    return replace(row, differing=float(differs.mean())).failed(Cause.WEIGHTS, detail)


def compare_output(name: str, actual: np.ndarray, expected: np.ndarray) -> LayerParity:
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
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        tolerance = max(OUTPUT_TOLERANCE, 4 * float(np.finfo(expected.dtype).eps))
        errors = np.abs(actual[differs].astype(np.float64) - expected[differs])
        differs = errors > tolerance * largest
        detail = f"off by up to {errors.max():.3g}, where PyTorch's largest value is {largest:.3g}"
    row = replace(row, differing=float(differs.sum() / max(actual.size, 1)))
    return row.failed(Cause.UNEXPLAINED, detail) if differs.any() else row


def largest_error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float | None:
    """As a share of each output's range."""
    errors = [
        float(np.abs(a.astype(np.float64) - b).max() / np.ptp(b.astype(np.float64)))
        for a, b in zip(actual, expected, strict=True)
        if a.shape == b.shape and b.size and np.isfinite(b).all() and b.min() < b.max()
    ]
    return max(filter(np.isfinite, errors), default=None)


def _other_shape(
    row: LayerParity, actual: tuple[int, ...], expected: tuple[int, ...]
) -> LayerParity:
    detail = f"its shape is {list(actual)}, and PyTorch's is {list(expected)}"
    return row.failed(Cause.UNEXPLAINED, detail)
