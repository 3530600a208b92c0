"""Predict the noise that rounding adds to one layer's result, from its statistics alone."""

import numpy as np

from qonnx_core.algorithms.balancing import Multiplier
from qonnx_core.algorithms.layer_input import by_column
from qonnx_core.algorithms.statistics import LayerStatistics
from qonnx_core.placement.grids import rounded
from qonnx_core.placement.plan import PlannedLayer

# About this many weights stand for all.
_WEIGHTS = 2**15
# The share of a weight's noise that GPTQ typically leaves.
_AFTER_GPTQ = 1 / 4


class LayerNoise:
    """Noise is a share of an output channel's variance, averaged over those channels."""

    def __init__(self, layer: PlannedLayer, seen: LayerStatistics, is_tied: bool) -> None:
        """`is_tied` says that an embedding reads the same rounded weight."""
        self._layer, self._seen = layer, seen
        weight, variances = seen.matrix * seen.output_gain, seen.result_variance
        # A loud channel is judged on its own scale, and a quiet one on that of the typical one.
        typical = np.median(variances[variances > 0]) if variances.any() else 1
        importance = 1 / (variances + typical) / variances.size
        # For each input channel, what an error of 1 in it adds.
        self.gains = self._by_channel(importance.swapaxes(1, 2) @ np.square(weight))
        stride = min(-(-weight.size // _WEIGHTS), -(-weight.shape[1] // 32))
        self._weight = weight[:, ::stride].copy()
        self._importance = importance[:, ::stride] * (weight.shape[1] / self._weight.shape[1])
        # What multiplies a weight's error. A bias takes care of the mean.
        self._power = seen.variance + (np.square(seen.mean) if layer.bias is None else 0)
        self._power = self._power * (1 if layer.rounding == "nearest" else _AFTER_GPTQ)
        if is_tied:
            # The embedding's noise, as a share of its power, is that of inputs that are all alike.
            self._power = self._power + 1 / max(self.gains.sum(), 2.0**-100)

    def of_input(self, step: float, factors: np.ndarray | None) -> float:
        """With the input times `factors` rounded to this step."""
        gains = self.gains if factors is None else self.gains / np.square(factors)
        return float(gains.sum()) * float(step) ** 2 / 12

    def of_weight(self, factors: np.ndarray | None, max_input_code: int) -> float:
        columns = columns_of(self._seen, factors).astype(np.float32)
        saturating = self._layer.saturating_code and max_input_code
        nearest = round_to_nearest(self._layer, self._weight / columns, saturating)
        squares = np.square(nearest * columns - self._weight, dtype=np.float64)
        return float((squares @ self._power.swapaxes(1, 2) * self._importance).sum())

    def multipliers(self) -> list[Multiplier]:
        """None for a depthwise layer, whose steps follow any factor."""
        (groups, outputs, _), channels = self._weight.shape, self._seen.channels
        if groups == channels:
            return []
        sizes = np.abs(self._weight).reshape(groups, outputs, channels // groups, -1).max(3)
        own = Multiplier(sizes.astype(np.float64), self._importance, self._by_channel(self._power))
        # Whatever the bits and the clipping, it is to give the true noise without factors.
        scale = self.of_weight(None, self._layer.max_input_code) / (
            own.noise(np.ones(channels)) or 1
        )
        return [own._replace(importance=scale * own.importance)]

    def _by_channel(self, by_column: np.ndarray) -> np.ndarray:
        return by_column.reshape(self._seen.channels, -1).sum(1, np.float64)


def columns_of(seen: LayerStatistics, factors: np.ndarray | None) -> np.ndarray:
    """A factor for each input channel, as [groups, 1, columns]."""
    groups, _, columns = seen.matrix.shape
    return by_column(factors, groups, groups * columns // seen.channels)


def round_to_nearest(
    layer: PlannedLayer, matrix: np.ndarray, saturating_code: int | None
) -> np.ndarray:
    rows = matrix.reshape(-1, matrix.shape[2])
    return rounded(layer.grid(rows, saturating_code), rows).reshape(matrix.shape)
