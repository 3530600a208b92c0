"""SmoothQuant (Xiao et al., arXiv 2211.10438): move outliers from a layer's input into its weight.

Transformers have a few channels that are far larger than the rest, and would take up the range.
"""

import numpy as np

from qonnx_core.algorithms.calibration import Calibration, Data, Observer
from qonnx_core.algorithms.channel_sizes import ChannelExtremes, balancing_factors, column_sizes
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.layer_trial import LayerTrial
from qonnx_core.placement.grids import activation_grid
from qonnx_core.placement.plan import Plan, PlannedLayer

# How much of a channel's size moves over.
_STRENGTHS = (0.25, 0.5, 0.75)
# Smoothing costs a pass over the input, so it has to lower the error to this share.
_WORTHWHILE = 0.8
# Quieter channels are taken to be as loud as one of these quantiles. A neuron that seldom fires
# is quiet in the sample, and would be clipped later if it were scaled up.
_FLOORS = (0, 0.5, 0.75, 0.9, 0.97, 0.99)


def smooth(calibration: Calibration) -> None:
    plan = calibration.plan
    equalized = {reader for group in plan.channel_groups for reader in group.readers}
    layers = [each for each in plan.layers if each.smoothing is not None and each not in equalized]
    calibration.runner.observe(extremes := ChannelExtremes(layers), Data.SAMPLE, "Smoothing")
    calibration.runner.observe(_Choice(plan, extremes), Data.FIRST, "Smoothing")


class _Choice(Observer):
    def __init__(self, plan: Plan, extremes: ChannelExtremes) -> None:
        super().__init__(extremes.found)
        self._extremes = extremes
        self._tied_heads = {layer.tied_to for layer in plan.layers}

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        if (extremes := self._extremes.found.pop(layer, None)) is None:
            return
        trial = LayerTrial(layer, given)
        code = layer.dynamic_code or 2 ** layer.planned_sources[0].bits - 1

        def error(factors: np.ndarray) -> float:
            scaled = extremes * factors
            grid = activation_grid(np.array([scaled.min(), scaled.max()]), code)
            shared = trial.weight_error(factors, code) if layer in self._tied_heads else 0
            return trial.error(factors, grid) + shared

        weights, (*_, largest) = column_sizes(given), (peaks := self._extremes.peaks[layer])
        unseen = _UnseenData(peaks, self._extremes.counts[layer], given, code)
        choices = [np.ones_like(largest)]
        errors = [error(choices[0]) + unseen.clipping(choices[0]) / trial.variance]
        for strength in _STRENGTHS:
            floors = np.quantile(largest, _FLOORS)
            tried = [balancing_factors(peaks[0].clip(min=f), weights, strength) for f in floors]
            best = int(np.argmin([unseen.clipping(f) + unseen.rounding(f) for f in tried]))
            choices.append(balancing_factors(largest.clip(min=floors[best]), weights, strength))
            clipping = unseen.clipping(tried[best]) / trial.variance
            errors.append((error(choices[-1]) + clipping) / _WORTHWHILE)
        layer.smoothing = choices[int(np.argmin(errors))]


class _UnseenData:
    """Estimates of a result's squared error on new data, for factors from the second peaks.

    The highest peaks then stand for what a batch outside the sample brings.
    """

    def __init__(self, peaks: np.ndarray, rows: int, given: LayerInput, code: int) -> None:
        self._known, self._new, self._rows, self._code = peaks[0], peaks[-1], rows, code
        squares = np.square(given.matrix[0]).mean(0)
        self._gains = squares.reshape(len(self._new), -1).sum(1, np.float64)

    def clipping(self, factors: np.ndarray) -> float:
        excess = (self._new - (self._known * factors).max() / factors).clip(min=0)
        return float(np.square(excess) @ self._gains) / self._rows

    def rounding(self, factors: np.ndarray) -> float:
        step = (self._known * factors).max() / self._code
        return float(np.square(step / factors) @ self._gains) / 12
