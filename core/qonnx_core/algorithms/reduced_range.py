"""Keep each layer right on x86 CPUs without VNNI, which add pairs of products in 16 bits.

The largest input code, times the sum of two weight codes, must fit. Either side can give up part
of its range, and a trial on real data decides how much each does.
"""

from collections import defaultdict

import numpy as np

from qonnx_core.algorithms.calibration import Calibration, Data, Observer
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.layer_trial import LayerTrial
from qonnx_core.algorithms.ranges import bounds_for
from qonnx_core.placement.plan import PlannedActivation, PlannedLayer

# The weights give up a bit; each side gives up half; the input gives up a bit.
_MAX_CODES = (255, 180, 127)


def reduce_ranges(calibration: Calibration) -> None:
    layers = [layer for layer in calibration.plan.layers if layer.saturating_code]
    trials = _Trials(calibration, layers)
    calibration.runner.observe(trials, Data.FIRST, "Avoiding saturation")
    for activation, errors in trials.errors.items():
        activation.reduced_code = _MAX_CODES[int(errors.argmin())]
    for layer in layers:
        layer.saturating_code = layer.max_input_code


class _Trials(Observer):
    def __init__(self, calibration: Calibration, layers: list[PlannedLayer]) -> None:
        super().__init__(layers)
        self._grids = {
            source: [source.grid(bounds_for(calibration, source, n), n) for n in _MAX_CODES]
            for source in {source for layer in layers for source in layer.planned_sources}
            if source.reduced_code
        }
        self.errors: dict[PlannedActivation, np.ndarray] = defaultdict(
            lambda: np.zeros(len(_MAX_CODES))
        )

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        trial = LayerTrial(layer, given)
        for source in filter(self._grids.__contains__, layer.planned_sources):
            self.errors[source] += [trial.error(layer.smoothing, g) for g in self._grids[source]]
