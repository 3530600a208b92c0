"""Level a tensor's channels by a factor for each, which the weights that read it make up for.

Before a Linear this is SmoothQuant (Xiao et al., arXiv 2211.10438). Between convolutions it is
cross-layer equalization (Nagel et al., arXiv 1906.04721). A depthwise layer has a scale for each
channel anyway, so its input is levelled for free, and in effect gets a range for each channel.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from qonnx_core.algorithms.balancing import WORTHWHILE, Tensor, best_factors
from qonnx_core.algorithms.layer_noise import LayerNoise
from qonnx_core.algorithms.ranges import live_peaks
from qonnx_core.algorithms.statistics import Statistics
from qonnx_core.placement.plan import Plan, PlannedActivation, PlannedLayer


def level_channels(
    plan: Plan, seen: Statistics, noise: Mapping[PlannedLayer, LayerNoise]
) -> dict[PlannedActivation, np.ndarray]:
    """Set the factors. For each levelled activation, return the peaks to expect of new data."""
    expected: dict[PlannedActivation, np.ndarray] = {}
    # For each activation's channels, what an error of 1 adds to the noise of those that read it.
    gains: dict[PlannedActivation, np.ndarray] = defaultdict(lambda: np.zeros(1))
    for group in reversed(plan.channel_groups):
        if not noise.keys() >= {*group.readers} or not all(
            _ran(x, seen) for x in group.activations
        ):
            continue
        for layer in group.readers:
            gains[layer.planned_sources[0]] = gains[layer.planned_sources[0]] + noise[layer].gains
        tensors, later = [], np.zeros(group.activations[0].channel_factors.size)
        # An error also reaches whatever is computed from the tensor, such as a residual sum.
        for activation in reversed(group.activations):
            later = later + gains[activation]
            tensors.append(tensor := _tensor(activation, seen, later if later.any() else later + 1))
            if (origin := activation.origin) and _ran(origin, seen):
                before = _tensor(origin, seen, later).first.sum(0).clip(min=2.0**-60)
                slopes = (tensor.first.sum(0) / before).clip(max=1)
                gains[origin] = gains[origin] + later * np.square(slopes)
        readers = [each for layer in group.readers for each in noise[layer].multipliers()]
        # With few bits, a range lies far below the peaks that the factors would level. That pays
        # only before a depthwise layer, whose weights lose nothing by it.
        is_for_dense_layers = len(readers) == len(group.readers) > 0
        if is_for_dense_layers and any(x.bits < 8 for x in group.activations):
            continue
        # A gate can leave a whole channel within one step, which errs more than is predicted.
        is_gated = any(activation.gate for activation in group.activations)
        factors, peaks = best_factors(tensors, readers, 1 if is_gated else WORTHWHILE)
        if peaks is not None:
            expected.update(zip(reversed(group.activations), peaks, strict=True))
        for activation in group.activations:
            _set_factors(activation, factors)
        for layer in group.readers:
            layer.smoothing = factors
    for activation in plan.activations:
        if activation.gate and activation.origin:
            # The product of the two tensors' codes then has the factors that it needs.
            ratios = activation.channel_factors / activation.origin.channel_factors
            _set_factors(activation.gate, ratios)
    in_groups = {reader for group in plan.channel_groups for reader in group.readers}
    for layer, own in noise.items():
        if layer.smoothing is not None and layer not in in_groups:
            x = seen.layers[layer.name].peaks
            tensor = Tensor(x.first, x.second, x.weight / x.count, layer.max_input_code, own.gains)
            layer.smoothing, peaks = best_factors([tensor], own.multipliers())
            if peaks is not None:
                expected.update(dict.fromkeys(layer.planned_sources, peaks[0]))
    return expected


def _ran(activation: PlannedActivation, seen: Statistics) -> bool:
    """And always with the channels that it has factors for."""
    peaks = seen.peaks(activation)
    return peaks is not None and peaks.first.shape[1] == activation.channel_factors.size


def _tensor(activation: PlannedActivation, seen: Statistics, gains: np.ndarray) -> Tensor:
    peaks = seen.peaks(activation)
    assert peaks is not None
    first, second = (live_peaks(activation, each) for each in (peaks.first, peaks.second))
    if activation.addend is not None and (other := seen.peaks(activation.addend)) is not None:
        # Its range will stop where the ReLU after the sum gives 0 anyway.
        first[0], second[0] = (each[0].clip(max=other.first[1].max()) for each in (first, second))
    return Tensor(first, second, peaks.weight / peaks.count, activation.max_code, gains)


def _set_factors(activation: PlannedActivation, factors: np.ndarray) -> None:
    own = activation.factors
    assert own is not None
    activation.factors = np.broadcast_to(factors, own.size).reshape(own.shape).copy()
