"""What one pass over the data tells about a model, in memory that does not grow with the data."""

import itertools
from collections.abc import Hashable

import numpy as np

from qonnx_core.algorithms.histogram import Histogram
from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.runner import Observer, Runner
from qonnx_core.errors import QonnxError
from qonnx_core.placement.plan import PlannedActivation, PlannedLayer, Quantizer

# Of each call of a layer, so many rows are drawn, and the results of so many are computed.
_ROWS, _ROWS_PER_COLUMN, _RESULT_ROWS = 1024, 16, 128
# Columns are correlated only within blocks of at most this many. That keeps the cost linear in
# their number, and needs few rows.
_BLOCK = 512
# Of each call, this many values at most go into a histogram.
_COUNTED = 2**18
# With so many values in a channel, clipping and rounding count alike. The next bound their ratio.
_EVEN_COUNT, _WEIGHTS = 40_000, (0.1, 16)


class Peaks:
    """How far each channel reaches below and above zero, as [2, channels]."""

    def __init__(self) -> None:
        # The furthest, and the furthest in any other half of a batch.
        self.first = self.second = np.zeros((2, 1), np.float32)
        # Of the values in one channel.
        self.count = self._halves = 0

    @property
    def weight(self) -> float:
        """How much a clipped peak counts, against a rounding error of the same size.

        In a large image, rounding errors are alike in neighbouring pixels, and add up. In a small
        one, late in a model, a peak is several pixels that together say what the image shows.
        """
        return float(np.clip(_EVEN_COUNT / max(self.count, 1), *_WEIGHTS))

    def add(self, x: np.ndarray) -> None:
        """`x` is [batch, channels, ...]."""
        for half in np.array_split(x, min(len(x), 2)):
            sides = -half.min(0), half.max(0)
            own = np.stack([side.reshape(len(side), -1).max(1) for side in sides]).clip(min=0)
            if self.count and own.shape != self.first.shape:
                # One quantizer serves tensors of several widths, so channels mean nothing.
                own, self.first, self.second = (
                    each.max(1, keepdims=True) for each in (own, self.first, self.second)
                )
            lesser = np.minimum(self.first, own) if self._halves else own
            self.second = np.maximum(self.second, lesser) if self._halves > 1 else lesser
            self.first = np.maximum(self.first, own)
            self.count += half.size // own.shape[1]
            self._halves += 1


class LayerStatistics:
    """Of the rows that the layer's matrix multiplies. Arrays are [groups, 1, columns]."""

    def __init__(self, given: LayerInput, with_covariance: bool) -> None:
        self.matrix, self.channels = given.matrix, given.x.shape[1]
        self.peaks = Peaks()
        self.output_gain = np.ones((*self.matrix.shape[:2], 1), np.float32)
        self.drawn_rows = self._all_rows = 0
        groups, _, columns = self.matrix.shape
        # Products about a point near the mean lose nothing to cancellation in float32.
        self._origin = given.mean_row().astype(np.float32)
        self._sum, self._drawn_sum, self._squares = np.zeros((3, groups, 1, columns))
        self._result_squares = np.zeros((groups, 1, self.matrix.shape[1]))
        blocks = -(-columns // _BLOCK)
        self._block = -(-columns // blocks)
        shape = groups * blocks, self._block, self._block
        self._products = np.zeros(shape, np.float32) if with_covariance else None
        self.has_covariance = with_covariance

    def add(self, given: LayerInput) -> None:
        if given.matrix.shape != self.matrix.shape:
            return
        self.peaks.add(given.x)
        self._sum += given.row_count * given.mean_row()
        self._all_rows += given.row_count
        rows = given.rows(min(_ROWS, _ROWS_PER_COLUMN * self._block), seed=self._all_rows)
        rows -= self._origin
        self.drawn_rows += rows.shape[1]
        self._drawn_sum += rows.sum(1, keepdims=True)
        self._squares += np.einsum("grc,grc->gc", rows, rows)[:, None]
        few = rows[:, :: -(-rows.shape[1] // _RESULT_ROWS)]
        results = np.square(few @ self.matrix.swapaxes(1, 2))
        self._result_squares += results.mean(1, keepdims=True) * rows.shape[1]
        if self._products is not None:
            blocks = self.in_blocks(rows)
            self._products += blocks.swapaxes(1, 2) @ blocks

    @property
    def mean(self) -> np.ndarray:
        return (self._sum / self._all_rows).astype(np.float32)

    @property
    def variance(self) -> np.ndarray:
        spread = self._squares / self.drawn_rows - np.square(self._drawn_sum / self.drawn_rows)
        return spread.clip(min=0).astype(np.float32)

    @property
    def result_variance(self) -> np.ndarray:
        """After any BatchNorm, as [groups, outputs, 1]."""
        return (self._result_squares / self.drawn_rows).swapaxes(1, 2) * self.output_gain**2

    def covariance(self, about_zero: bool) -> np.ndarray:
        """As [groups * blocks, block, block]."""
        assert self._products is not None
        shift = self.in_blocks((self._drawn_sum / self.drawn_rows).astype(np.float32))
        covariance = self._products / self.drawn_rows - shift.swapaxes(1, 2) * shift
        mean = self.in_blocks(self.mean)
        return covariance + mean.swapaxes(1, 2) * mean if about_zero else covariance

    def in_blocks(self, array: np.ndarray, mode: str = "constant") -> np.ndarray:
        """From [groups, rows, columns] to [groups * blocks, rows, block], padded with zeros."""
        groups, rows, columns = array.shape
        if missing := -columns % self._block:
            array = np.pad(array, ((0, 0), (0, 0), (0, missing)), mode)  # type: ignore[call-overload]
        blocks = array.reshape(groups, rows, -1, self._block).swapaxes(1, 2)
        return blocks.reshape(-1, rows, self._block)

    def from_blocks(self, blocks: np.ndarray) -> np.ndarray:
        groups, rows, columns = self.matrix.shape
        joined = blocks.reshape(groups, -1, rows, self._block).swapaxes(1, 2)
        return joined.reshape(groups, rows, -1)[:, :, :columns]


class Statistics:
    """By the quantizers' names, so that they also serve a plan with other rules."""

    def __init__(self) -> None:
        self.layers: dict[Hashable, LayerStatistics] = {}
        self._peaks: dict[Hashable, Peaks] = {}
        self._histograms: dict[Hashable, Histogram] = {}
        self._has_read_data = False

    def observe(self, runner: Runner) -> None:
        """The first time on all the data. After that on the sample, for new quantizers alone."""
        plan, data = runner.plan, runner.data
        missing: list[Quantizer] = [
            *(each for each in plan.activations if self.peaks(each) is None),
            *(each for each in plan.layers if each.needs_statistics and not self._knows(each)),
        ]
        observer = _FirstLook(missing, self.layers, self._peaks)
        if not self._has_read_data:
            self._has_read_data = True
            runner.observe(observer, data.to_fit())
            if data.is_blank and plan.activations:
                raise QonnxError(
                    "The calibration data is empty, or has one value throughout, so it gives no "
                    "ranges. Pass real inputs, prepared as they are for the model."
                )
        elif missing:
            runner.observe(observer, data.shown(data.sample, "Calibrating"))

    def _knows(self, layer: PlannedLayer) -> bool:
        seen = self.layers.get(layer.name)
        return seen is not None and (seen.has_covariance or layer.rounding != "auto")

    def peaks(self, activation: PlannedActivation) -> Peaks | None:
        """None if it never ran."""
        if activation.reader is None:
            return self._peaks.get(_with_channels(activation))
        layer = self.layers.get(activation.reader.name)
        return None if layer is None else layer.peaks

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


def _with_channels(activation: PlannedActivation) -> Hashable:
    return activation.name, activation.factors is not None


def _channels_second(activation: PlannedActivation, x: np.ndarray) -> np.ndarray:
    """As [batch, channels, ...]. Where no factors say which the channels are, there is one."""
    if activation.reader is not None:
        return x
    if (factors := activation.factors) is None or x.shape[-factors.ndim :][:1] != factors.shape[:1]:
        return np.atleast_1d(x)[:, None]
    return x.reshape(-1, *x.shape[-factors.ndim :])


class _FirstLook(Observer):
    def __init__(
        self,
        wanted: list[Quantizer],
        layers: dict[Hashable, LayerStatistics],
        peaks: dict[Hashable, Peaks],
    ) -> None:
        # A layer's own input has the layer's peaks.
        super().__init__(each for each in wanted if not getattr(each, "reader", None))
        self._layers, self._peaks, self._started = layers, peaks, set[PlannedLayer]()

    def activation(self, activation: PlannedActivation, x: np.ndarray) -> None:
        peaks = self._peaks.setdefault(_with_channels(activation), Peaks())
        peaks.add(_channels_second(activation, x))

    def layer(self, layer: PlannedLayer, given: LayerInput) -> None:
        if layer not in self._started:
            self._started.add(layer)
            self._layers[layer.name] = LayerStatistics(given, layer.rounding == "auto")
        self._layers[layer.name].add(given)

    def batch_norm(self, layer: PlannedLayer, gain: np.ndarray) -> None:
        if (seen := self._layers.get(layer.name)) and gain.size == seen.output_gain.size:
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
