"""Choose each activation's range: by the least error (MSE calibration), min-max or a percentile."""

import math

import numpy as np

from qonnx_core.algorithms.calibration import Calibration
from qonnx_core.algorithms.sqnr import badness
from qonnx_core.placement.plan import PlannedActivation

# The higher, the less it clips. A model's own outputs decide: transformers need their outliers.
_POWERS = (2.0, 4.0, math.inf)


def choose_ranges(calibration: Calibration) -> None:
    def use(power: float) -> None:
        for activation in calibration.histograms:
            activation.bounds = bounds_for(calibration, activation, activation.max_code, power)
        for activation in calibration.histograms:
            _drop_what_no_addend_lifts(activation)

    def badness_with(power: float) -> tuple[int, float]:
        use(power)
        return badness(calibration.measure_enough().values())

    has_choice = calibration.options.ranges == "least_error" and calibration.histograms
    use(min(_POWERS, key=badness_with) if has_choice else _POWERS[0])


def _drop_what_no_addend_lifts(activation: PlannedActivation) -> None:
    """At the end of a residual block, a lower value gives zero whatever is added to it."""
    if activation.addend is not None:
        low, high = activation.bounds
        activation.bounds = np.array([max(low, -activation.addend.bounds[1]), high], np.float32)


def bounds_for(
    calibration: Calibration, activation: PlannedActivation, max_code: int, power: float = 4
) -> np.ndarray:
    histogram, options = calibration.histograms.get(activation), calibration.options
    if histogram is None or activation.is_pinned:
        return activation.bounds
    if options.ranges == "least_error":
        # With few levels, no outlier is worth a wider range.
        return histogram.least_error_range(max_code, power if max_code >= 127 else 2)
    return histogram.percentile_range(100 if options.ranges == "min_max" else options.percentile)
