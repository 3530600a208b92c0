"""Record an FP8 quantizer. NumPy cannot exchange FP8 with onnxruntime, so its levels stand in."""

import math

import numpy as np

from qonnx_core.formats.record import FLOAT_NOISE, RecordedActivation, largest_unmasked
from qonnx_core.scheme.quantizers import Float8Quantizer


def record_float8(quantizer: Float8Quantizer, x: np.ndarray) -> RecordedActivation:
    grid, element = quantizer.grid, quantizer.grid.element
    assert element is not None
    assert element.dtype is not None
    positions = grid.positions(x)
    codes = grid.codes_at(positions)
    levels = grid.levels(codes)
    if not quantizer.saturates:
        levels = positions.astype(element.dtype.numpy()).astype(np.float32) * grid.level_scale
    # The steps are uneven, so distances are shares of the largest value.
    largest = min(largest_unmasked(positions), 16 * float(element.values[-1])) or 1.0
    thresholds = np.r_[-np.inf, element.thresholds, np.inf]
    distance = np.minimum(
        np.abs(positions - thresholds[codes]), np.abs(thresholds[1:][codes] - positions)
    )
    margins = np.minimum(distance / largest, 1).astype(np.float16)
    widest = math.ceil(float(np.diff(element.values).max() * grid.level_scale) * 1.001)
    has_nan = bool(np.isnan(x).any())
    return RecordedActivation(np.asarray(levels), margins, FLOAT_NOISE, None, widest, has_nan)
