"""Judge one tensor of the file against its record."""

import numpy as np

from qonnx_runtime._manifest import Weight
from qonnx_runtime._parity.record import Tap, WeightCodes, as_rows, hash_rows
from qonnx_runtime._parity.report import LayerParity, Verdict

# For float outputs, as a share of the largest. They may lie many float layers past a quantizer.
OUTPUT_TOLERANCE = 1e-4
OTHER_GRID = "its scale, zero point or range is not the model's; export the model again"


def compare_codes(name: str, actual: np.ndarray, tap: Tap, bias_slack: float) -> LayerParity:
    """Codes may differ by one step, and only where the value lay next to a threshold."""
    kind = "rounding" if tap.grid is None else "activation"
    if actual.shape != tap.codes.shape:
        return _other_shape(name, kind, actual.shape, tap.codes.shape)
    differs = actual != tap.codes
    if not differs.any():
        return LayerParity(name, kind, Verdict.PASS, differing=0.0, max_steps=0)
    steps = np.abs(actual[differs].astype(np.float64) - tap.codes[differs])
    # Margins are stored as float16.
    margins = tap.margins[differs].astype(np.float64) * (1 - 2.0**-10)
    explained = (steps <= tap.largest_flip) & (margins <= tap.noise + bias_slack)
    if not explained.all():
        verdict = Verdict.FAIL
        cause = f"{np.sum(~explained)} codes differ, and no rounding boundary explains it"
    else:
        verdict = Verdict.PASS
        cause = "rounding ties" if (margins <= tap.noise).all() else "bias rounding"
    largest = int(steps.max()) if np.isfinite(steps).all() else None
    return LayerParity(name, kind, verdict, cause, float(differs.mean()), largest)


def compare_weight(entry: Weight, stored: np.ndarray, expected: WeightCodes) -> LayerParity:
    stored = stored.T if entry.transposed else stored
    if entry.halved and stored.ndim > 2 and stored.shape[2] % 2 == 0:
        stored = stored[:, :, ::2].astype(np.int32) + stored[:, :, 1::2]
    if stored.shape != expected.shape:
        return _other_shape(entry.name, "weight", stored.shape, expected.shape)
    multiplier, shift = (a.reshape(-1, 1).astype(np.int32) for a in (entry.multiplier, entry.shift))
    codes, rest = np.divmod(
        as_rows(stored, entry.axis).astype(np.int32) - shift, np.where(multiplier, multiplier, 1)
    )
    differs = (hash_rows(codes) != expected.row_hashes[entry.axis]) | rest.any(axis=1)
    differs &= multiplier[:, 0] != 0
    if differs.any():
        cause = f"the codes of {differs.sum()} channels are not the model's; export it again"
        return LayerParity(entry.name, "weight", Verdict.FAIL, cause, float(differs.mean()))
    if not entry.grid.matches(expected.grid):
        return LayerParity(entry.name, "weight", Verdict.FAIL, OTHER_GRID)
    return LayerParity(entry.name, "weight", Verdict.PASS, differing=0.0, max_steps=0)


def compare_output(name: str, actual: np.ndarray, expected: np.ndarray) -> LayerParity:
    if actual.shape != expected.shape:
        return _other_shape(name, "output", actual.shape, expected.shape)
    if actual.dtype != expected.dtype:
        cause = f"its type is {actual.dtype}, and PyTorch's is {expected.dtype}"
        return LayerParity(name, "output", Verdict.FAIL, cause)
    differs = actual != expected
    cause = "its values are not PyTorch's"
    if expected.dtype.kind == "f" and differs.any():
        if np.isnan(expected).any() or np.isnan(actual).any():
            where = "PyTorch" if np.isnan(expected).any() else "the file"
            return LayerParity(name, "output", Verdict.FAIL, f"{where} gives NaN on these inputs")
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        tolerance = max(OUTPUT_TOLERANCE, 4 * float(np.finfo(expected.dtype).eps))
        errors = np.abs(actual[differs].astype(np.float64) - expected[differs])
        differs = errors > tolerance * largest
        cause = f"off by up to {errors.max():.3g}, where PyTorch's largest value is {largest:.3g}"
    if not differs.any():
        return LayerParity(name, "output", Verdict.PASS, differing=0.0)
    return LayerParity(name, "output", Verdict.FAIL, cause, float(differs.sum() / actual.size))


def _other_shape(
    name: str, kind: str, actual: tuple[int, ...], expected: tuple[int, ...]
) -> LayerParity:
    cause = f"its shape is {list(actual)}, and PyTorch's is {list(expected)}"
    return LayerParity(name, kind, Verdict.FAIL, cause)
