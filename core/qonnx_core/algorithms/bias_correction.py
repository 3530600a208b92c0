"""Take from each layer's bias the mean error that the rounding of its weight adds to a channel.

Each layer is measured on float inputs, so one pass serves all. To correct for the layers before
it too is sound only one layer at a time, which `gptq.py` does.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from qonnx_core.algorithms.calibration import Calibration, Data, Observer
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.layer_trial import round_to_nearest
from qonnx_core.placement.plan import PlannedLayer


def correct_biases(calibration: Calibration) -> None:
    means = _MeanRows(layer for layer in calibration.plan.layers if layer.bias is not None)
    calibration.runner.observe(means, Data.SAMPLE, "Correcting biases")
    calibration.runner.observe(_Corrector(means), Data.FIRST, "Correcting biases")


class _MeanRows(Observer):
    def __init__(self, layers: Iterable[PlannedLayer]) -> None:
        super().__init__(layers)
        self.sums: dict[PlannedLayer, np.ndarray] = {}
        self.counts = Counter[PlannedLayer]()

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        self.sums[layer] = self.sums.get(layer, 0) + given.row_count * given.mean_row()
        self.counts[layer] += given.row_count


class _Corrector(Observer):
    """A pass of its own, so that each weight is rounded once and none is kept."""

    def __init__(self, means: _MeanRows) -> None:
        super().__init__(means.sums)
        self._means = means

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        if (total := self._means.sums.pop(layer, None)) is None:
            return
        columns = given.by_column(layer.smoothing)
        matrix = given.matrix / columns
        errors = matrix - round_to_nearest(layer, matrix, layer.saturating_code)
        mean = (total * columns / self._means.counts[layer]).astype(np.float32)
        layer.bias = (errors @ mean.swapaxes(1, 2)).ravel()
