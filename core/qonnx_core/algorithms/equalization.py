"""Cross-layer equalization: level the channels of a convolutional net by rescaling its weights.

As in Nagel et al. (arXiv 1906.04721), the layers that write a channel are multiplied by a factor
and those that read it divided, so the file has no step for it. As in SmoothQuant, the factors come
from the activations too. They are powers of two, so moving them about changes no bit.
"""

import numpy as np

from qonnx_core.algorithms.calibration import Calibration, Data, Observer
from qonnx_core.algorithms.channel_sizes import ChannelExtremes, balancing_factors, column_sizes
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.layer_trial import LayerTrial
from qonnx_core.placement.grids import activation_grid
from qonnx_core.placement.plan import ChannelGroup, PlannedLayer, Quantizer

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
# A smaller gain may be the sample's luck.
_WORTHWHILE = 0.9


def equalize(calibration: Calibration) -> None:
    groups, runner = calibration.plan.channel_groups, calibration.runner
    extremes = ChannelExtremes(each for group in groups for each in _members(group))
    runner.observe(extremes, Data.SAMPLE, "Equalizing")
    groups = [group for group in groups if extremes.found.keys() >= _members(group)]
    runner.observe(readers := _Readers(groups), Data.FIRST, "Equalizing")
    for group in groups:
        if not readers.trials.keys() >= {*group.readers}:
            continue
        factors = _best_factors(group, extremes.found, readers)
        for activation in group.activations:
            assert activation.factors is not None
            activation.factors = factors.reshape(activation.factors.shape)
        for reader in group.readers:
            reader.smoothing = factors


def _members(group: ChannelGroup) -> set[Quantizer]:
    return {*group.activations, *group.readers}


class _Readers(Observer):
    def __init__(self, groups: list[ChannelGroup]) -> None:
        super().__init__(reader for group in groups for reader in group.readers)
        self.trials: dict[PlannedLayer, LayerTrial] = {}
        self.column_sizes: dict[PlannedLayer, np.ndarray] = {}

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        self.trials[layer] = LayerTrial(layer, given)
        # Each output channel has a scale of its own, so only sizes within it count.
        largest = np.abs(given.weight).max(tuple(range(1, given.weight.ndim)), keepdims=True)
        levelled = given.weight / np.where(largest > 0, largest, 1)
        self.column_sizes[layer] = column_sizes(LayerInput(given.x, levelled))


def _best_factors(
    group: ChannelGroup, extremes: dict[Quantizer, np.ndarray], readers: _Readers
) -> np.ndarray:
    inputs = np.abs(np.concatenate([extremes[each] for each in group.activations])).max(0)
    weights = np.max([readers.column_sizes[reader] for reader in group.readers], axis=0)

    def error(factors: np.ndarray) -> float:
        total = 0.0
        for reader in group.readers:
            source, seen = reader.planned_sources[0], extremes[reader] * factors
            grid = activation_grid(np.array([seen.min(), seen.max()]), 2**source.bits - 1)
            total += readers.trials[reader].error(factors, grid)
        return total

    choices = [
        np.exp2(np.log2(balancing_factors(inputs, weights, strength)).round())
        for strength in _STRENGTHS
    ]
    errors, ones = [error(factors) for factors in choices], np.ones_like(choices[0])
    return choices[errors.index(min(errors))] if min(errors) < _WORTHWHILE * error(ones) else ones
