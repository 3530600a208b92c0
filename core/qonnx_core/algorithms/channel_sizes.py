"""How large each input channel is in a layer's input and in its weight, and how to balance them."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from qonnx_core.algorithms.calibration import Observer
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.placement.plan import PlannedActivation, PlannedLayer, Quantizer

# A channel that happens to be quiet in the sample may not be so later.
_QUIETEST, _LOUDEST = 0.5, 2**12


class ChannelExtremes(Observer):
    """The lowest and the highest value of each channel, around zero, as [2, channels]."""

    def __init__(self, wanted: Iterable[Quantizer]) -> None:
        super().__init__(wanted)
        self.found: dict[Quantizer, np.ndarray] = {}
        # Each channel's two largest sizes in different batches, the smaller first.
        self.peaks: dict[Quantizer, np.ndarray] = {}
        self.counts = Counter[Quantizer]()

    def activation(self, activation: PlannedActivation, x: np.ndarray) -> None:
        assert activation.factors is not None
        self._add(activation, x.reshape(-1, *x.shape[-activation.factors.ndim :]))
        if activation.positive_only:
            self.found[activation][0] = 0

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        # The first batch counts as two, since it may be the only one.
        is_split = layer not in self.found and len(given.x) > 1
        for part in np.array_split(given.x, 1 + is_split):
            self._add(layer, part)

    def _add(self, quantizer: Quantizer, x: np.ndarray) -> None:
        x = x.reshape(*x.shape[:2], -1) if x.ndim > 2 else x
        others = (0, 2)[: x.ndim - 1]
        own = np.stack([x.min(others), x.max(others)])
        low, high = self.found.get(quantizer, (0, 0))
        self.found[quantizer] = np.stack([np.minimum(own[0], low), np.maximum(own[1], high)])
        sizes = np.vstack([*self.peaks.get(quantizer, ()), np.abs(own).max(0)])
        self.peaks[quantizer] = np.sort(sizes, 0)[-2:]
        self.counts[quantizer] += x.size // x.shape[1]


def column_sizes(given: LayerInput) -> np.ndarray:
    """The largest weight that multiplies each input channel."""
    return np.abs(given.matrix).max(1).reshape(given.x.shape[1], -1).max(1)


def balancing_factors(inputs: np.ndarray, weights: np.ndarray, strength: float) -> np.ndarray:
    """What to multiply the input by. A strength of 1 levels its channels, and 0 the weight's."""
    return _relative(weights) ** (1 - strength) / _relative(inputs) ** strength


def _relative(sizes: np.ndarray) -> np.ndarray:
    typical = np.quantile(sizes[sizes > 0], 0.5, method="lower") if sizes.any() else 1
    return (sizes / typical).clip(_QUIETEST, _LOUDEST).astype(np.float32)
