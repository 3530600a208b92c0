"""Record a recognized quantizer, and check it against what the user's own nodes computed."""

from dataclasses import replace

import numpy as np

from qonnx_core.errors import QonnxError
from qonnx_core.formats.record import FLOAT_NOISE, RecordedActivation, largest_unmasked
from qonnx_core.scheme.arithmetic import Arithmetic
from qonnx_torch._export.recognize.findings import RecognizedQuantizer


def record_recognized(
    quantizer: RecognizedQuantizer, x: np.ndarray, y: np.ndarray
) -> RecordedActivation:
    arithmetic, grid = quantizer.arithmetic, quantizer.grid
    codes = arithmetic.codes(x)
    levels = grid.levels(codes)
    allowed = grid.along_axis(grid.level_scale, x.ndim) / 2
    if quantizer.term.has("Ideally"):
        allowed = allowed + np.abs(np.spacing(x))
    if (wrong := (np.abs(levels - y) > allowed) & np.isfinite(x)).any():
        raise QonnxError(
            f"'{quantizer.name}', at {quantizer.line}, gives {y[wrong][0]:.9g} for the input "
            f"{x[wrong][0]:.9g}, where its grid has {levels[wrong][0]:.9g}. Its sums lose all "
            "precision on such inputs: write its bounds with torch.clamp."
        )
    if arithmetic.is_even:
        return replace(RecordedActivation.of_grid(grid, x), codes=codes)
    step_function = arithmetic.step_function
    # `sign` goes from -1 to 1 over a stair that holds zero alone.
    largest_flip = 2 if (step_function.first == step_function.last).any() else 1
    return RecordedActivation(codes, _margins(arithmetic, x), FLOAT_NOISE, grid, largest_flip)


def _margins(arithmetic: Arithmetic, x: np.ndarray) -> np.ndarray:
    """The distance to the nearest threshold, as a share of the largest value."""
    largest = largest_unmasked(x) or 1.0
    margins, firsts = np.empty(x.shape, np.float16), arithmetic.step_function.first
    values, results = (
        array[None] if len(firsts) == 1 else np.moveaxis(array, arithmetic.axis or 0, 0)
        for array in (x, margins)
    )
    for channel, (first, row) in enumerate(zip(firsts, values, strict=True)):
        thresholds = np.r_[-np.inf, first[1:], np.inf]
        above = np.searchsorted(thresholds, row).clip(1, len(first))
        distance = np.minimum(row - thresholds[above - 1], thresholds[above] - row)
        results[channel] = np.minimum(distance / largest, 1)
    return margins
