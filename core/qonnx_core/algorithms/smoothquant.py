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


def smooth(calibration: Calibration) -> None:
    plan = calibration.plan
    equalized = {reader for group in plan.channel_groups for reader in group.readers}
    layers = [each for each in plan.layers if each.smoothing is not None and each not in equalized]
    calibration.runner.observe(extremes := ChannelExtremes(layers), Data.SAMPLE, "Smoothing")
    calibration.runner.observe(_Choice(plan, extremes), Data.FIRST, "Smoothing")


class _Choice(Observer):
    def __init__(self, plan: Plan, extremes: ChannelExtremes) -> None:
        super().__init__(extremes.found)
        self._extremes = extremes.found
        self._tied_heads = {layer.tied_to for layer in plan.layers}

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        if (extremes := self._extremes.pop(layer, None)) is None:
            return
        trial = LayerTrial(layer, given)
        code = layer.dynamic_code or 2 ** layer.planned_sources[0].bits - 1

        def error(factors: np.ndarray) -> float:
            scaled = extremes * factors
            grid = activation_grid(np.array([scaled.min(), scaled.max()]), code)
            shared = trial.weight_error(factors, code) if layer in self._tied_heads else 0
            return trial.error(factors, grid) + shared

        sizes = np.abs(extremes).max(0), column_sizes(given)
        choices = [balancing_factors(*sizes, strength) for strength in _STRENGTHS]
        errors, ones = [error(factors) for factors in choices], np.ones_like(choices[0])
        is_worthwhile = min(errors) < _WORTHWHILE * error(ones)
        layer.smoothing = choices[errors.index(min(errors))] if is_worthwhile else ones
