"""Keep each layer right on x86 CPUs without VNNI, which add pairs of products in 16 bits.

The largest input code, times the sum of two weight codes, must fit. Either side can give up part
of its range, and the predicted noise decides how much each does.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from qonnx_core.algorithms.layer_noise import LayerNoise
from qonnx_core.algorithms.ranges import min_max_range
from qonnx_core.algorithms.statistics import Statistics
from qonnx_core.placement.plan import Plan, PlannedActivation, PlannedLayer

# The weights give up a bit; each side gives up half; the input gives up a bit.
_MAX_CODES = (255, 180, 127)


def reduce_ranges(plan: Plan, seen: Statistics, noise: Mapping[PlannedLayer, LayerNoise]) -> None:
    totals: dict[PlannedActivation, np.ndarray] = defaultdict(lambda: np.zeros(len(_MAX_CODES)))
    for layer, predicted in noise.items():
        for source in (each for each in layer.planned_sources if each.reduced_code):
            span = np.ptp(min_max_range(source, seen))
            totals[source] += [
                predicted.of_input(span / code, layer.smoothing)
                + (predicted.of_weight(layer.smoothing, code) if layer.saturating_code else 0)
                for code in _MAX_CODES
            ]
    for activation, total in totals.items():
        activation.reduced_code = _MAX_CODES[int(total.argmin())]
    for layer in plan.layers:
        layer.saturating_code = layer.saturating_code and layer.max_input_code
