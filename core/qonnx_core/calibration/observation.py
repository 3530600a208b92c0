"""Run the float model, and gather the statistics that the algorithms decide from."""

import itertools
from collections.abc import Hashable

import numpy as np

from qonnx_core.algorithms.histogram import Histogram
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.moments import PairedMoments
from qonnx_core.algorithms.statistics import LayerStatistics, Statistics
from qonnx_core.calibration.runner import Calls, Observer, Runner
from qonnx_core.errors import QonnxError
from qonnx_core.placement.plan import PlannedActivation, PlannedLayer, Quantizer

# Of each call, this many values at most go into a histogram.
_COUNTED = 2**18
# GPTQ in sequence draws this many rows for each layer.
_PAIRED_ROWS = 2**15


class Observations(Statistics):
    """They outlast a plan, so a later one runs the model only for the quantizers that are new."""

    def __init__(self) -> None:
        super().__init__()
        self._histograms: dict[Hashable, Histogram] = {}

    def observe(self, runner: Runner) -> None:
        """The first time on all the data, and after that on the sample."""
        plan, data = runner.plan, runner.data
        # A layer's own input has the layer's peaks.
        missing: list[Quantizer] = [
            *(each for each in plan.activations if not each.reader and self.peaks(each) is None),
            *(each for each in plan.layers if each.needs_statistics and not self._knows(each)),
        ]
        if not data.count:
            runner.observe(_FirstLook(missing, self), data.to_fit())
            if data.is_blank and plan.activations:
                raise QonnxError(
                    "The calibration data is empty, or has one value throughout, so it gives no "
                    "ranges. Pass real inputs, prepared as they are for the model."
                )
        elif missing:
            runner.observe(_FirstLook(missing, self), data.shown(data.sample, "Calibrating"))

    def _knows(self, layer: PlannedLayer) -> bool:
        seen = self.layers.get(layer.name)
        return seen is not None and (seen.has_covariance or layer.rounding != "auto")

    def histograms(self, runner: Runner) -> dict[PlannedActivation, Histogram]:
        """Of what each activation rounds on the sample, with the factors that it has now."""
        keys = {
            each: (each.name, each.channel_factors.tobytes())
            for each in runner.plan.activations
            if not each.is_pinned and self.peaks(each) is not None
        }
        if missing := {each: key for each, key in keys.items() if key not in self._histograms}:
            counter = _Counter({each: Histogram() for each in missing})
            runner.observe(counter, runner.data.shown(runner.data.sample, "Choosing ranges"))
            self._histograms |= {key: counter.histograms[each] for each, key in missing.items()}
        return {each: self._histograms[key] for each, key in keys.items()}


def paired_moments(calls: Calls, count: int) -> PairedMoments | None:
    """Of a layer's `count` calls. None if they were all empty."""
    moments, waiting = None, list[tuple[np.ndarray, np.ndarray]]()

    def add_waiting(to: PairedMoments) -> None:
        to.add_pair(*(np.concatenate(side, 1) for side in zip(*waiting, strict=True)))
        waiting.clear()

    for seed, (quantized, exact) in enumerate(calls):
        moments, most = moments or PairedMoments(quantized), -(-_PAIRED_ROWS // count)
        if quantized.matrix.shape == moments.matrix.shape:
            waiting.append((quantized.rows(most, seed), exact.rows(most, seed)))
        # Each addition passes over the whole covariance, so it waits for rows of half that size.
        if 2 * sum(rows.shape[1] for rows, _ in waiting) >= moments.block:
            add_waiting(moments)
    if moments and waiting:
        add_waiting(moments)
    return moments


def _channels_second(activation: PlannedActivation, x: np.ndarray) -> np.ndarray:
    """As [batch, channels, ...]. Where no factors say which the channels are, there is one."""
    if activation.reader is not None:
        return x
    if (factors := activation.factors) is None or x.shape[-factors.ndim :][:1] != factors.shape[:1]:
        return np.atleast_1d(x)[:, None]
    return x.reshape(-1, *x.shape[-factors.ndim :])


class _FirstLook(Observer):
    def __init__(self, wanted: list[Quantizer], seen: Statistics) -> None:
        super().__init__(wanted)
        self._seen, self._started = seen, set[PlannedLayer]()

    def activation(self, activation: PlannedActivation, x: np.ndarray) -> None:
        self._seen.add_peaks(activation, _channels_second(activation, x))

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        if layer not in self._started:
            self._started.add(layer)
            self._seen.layers[layer.name] = LayerStatistics(given, layer.rounding == "auto")
        self._seen.layers[layer.name].add(given)

    def batch_norm(self, layer: PlannedLayer, gain: np.ndarray) -> None:
        if (seen := self._seen.layers.get(layer.name)) and gain.size == seen.output_gain.size:
            seen.output_gain = gain.reshape(seen.output_gain.shape)


class _Counter(Observer):
    def __init__(self, histograms: dict[PlannedActivation, Histogram]) -> None:
        super().__init__(histograms)
        self.histograms = histograms

    def activation(self, activation: PlannedActivation, x: np.ndarray) -> None:
        x, factors = _channels_second(activation, x), activation.channel_factors
        # As [channels, values]. A prime stride falls into step with no row of an image.
        stride = next(n for n in itertools.count(-(-x.size // _COUNTED)) if _is_prime_or_one(n))
        planes = x.reshape(*x.shape[:2], -1)
        part = planes[:, :, ::stride] if planes.shape[2] >= len(planes) else planes[::stride]
        values = part.clip(*activation.live_bounds)
        if len(factors) == x.shape[1]:
            values *= factors[:, None]
        self.histograms[activation].add(values, x.size / part.size)


def _is_prime_or_one(n: int) -> bool:
    return all(n % divisor for divisor in range(2, int(n**0.5) + 1))
