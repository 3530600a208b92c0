"""Choose each activation's range: by the least error, min-max or a percentile."""

from collections.abc import Mapping

import numpy as np

from qonnx_core.algorithms.histogram import Histogram
from qonnx_core.algorithms.statistics import Statistics
from qonnx_core.placement.options import Options
from qonnx_core.placement.plan import Plan, PlannedActivation

_SIGNS = np.array([[-1], [1]], np.float32)


def live_peaks(activation: PlannedActivation, peaks: np.ndarray) -> np.ndarray:
    """`peaks`, cut off where no reader of the activation can tell."""
    return np.minimum(peaks, np.abs(activation.live_bounds, dtype=np.float32)[:, None])


def min_max_range(activation: PlannedActivation, seen: Statistics) -> np.ndarray:
    if activation.is_pinned or (peaks := seen.peaks(activation)) is None:
        return activation.bounds
    return _scaled(activation, peaks.first).max(1) * _SIGNS[:, 0]


def choose_ranges(
    plan: Plan,
    seen: Statistics,
    histograms: Mapping[PlannedActivation, Histogram],
    expected_peaks: Mapping[PlannedActivation, np.ndarray],
    options: Options,
) -> None:
    for activation in plan.activations:
        histogram, peaks = histograms.get(activation), seen.peaks(activation)
        if histogram is None or peaks is None:
            activation.bounds = min_max_range(activation, seen)
        elif options.ranges == "percentile":
            activation.bounds = histogram.percentile_range(options.percentile)
        else:
            # As much new data again exceeds each channel's peak about once, and by about as much
            # as that exceeds the second one. So rare large values keep room in the range, unless
            # there are too few levels to spend any on them.
            if activation.bits >= 8:
                new = expected_peaks.get(activation, 2 * peaks.first - peaks.second)
                histogram = histogram.including(_scaled(activation, new) * _SIGNS, peaks.weight)
            activation.bounds = histogram.least_error_range(activation.max_code)
            if activation.bits > 8 and activation in expected_peaks:
                # Levelling has taken the quiet channels' room, so half the extra bits give it back.
                activation.bounds *= 2 ** ((activation.bits - 8) / 2)
            _reach_flat_ends(activation, peaks.first)
        if not activation.bounds.any():
            activation.bounds = np.array([0, 1], np.float32)
    for activation in plan.activations:
        if activation.addend is not None:
            # If a + b feeds a ReLU, values of a below -max(b) all give 0, so a's range stops there.
            activation.bounds[0] = max(activation.bounds[0], -activation.addend.bounds[1])


def _reach_flat_ends(activation: PlannedActivation, peaks: np.ndarray) -> None:
    """Many values lie where a reader is flat, and none may be rounded out of there."""
    ends = np.abs(activation.live_range)[:, None]
    reached = np.where(peaks >= ends, ends * activation.channel_factors, 0).max(1)
    # Making zero a level moves each bound by up to half a step.
    margin = np.ptp(activation.bounds) / activation.max_code / 2
    wanted = np.where(reached > 0, reached + margin, 0)
    activation.bounds = (np.maximum(abs(activation.bounds), wanted) * _SIGNS[:, 0]).astype("f")


def _scaled(activation: PlannedActivation, peaks: np.ndarray) -> np.ndarray:
    return live_peaks(activation, peaks) * activation.channel_factors
