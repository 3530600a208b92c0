"""What one pass over the data tells about a model, in memory that does not grow with the data."""

from collections.abc import Hashable

import numpy as np

from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.algorithms.moments import Moments
from qonnx_core.placement.plan import PlannedActivation

# Columns are correlated only within blocks of at most this many. That keeps the cost linear in
# their number, and needs few rows: twice as many are drawn from each call.
_BLOCK = 512
# A row whose results have less than this share of the largest power is zero but for float noise.
_PADDING = 1e-11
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


class LayerStatistics(Moments):
    """Of the rows that the layer's matrix multiplies. Arrays are [groups, 1, columns]."""

    def __init__(self, given: LayerInput, with_covariance: bool) -> None:
        super().__init__(given, _BLOCK, with_covariance)
        self.peaks, self.channels = Peaks(), given.x.shape[1]
        # What a BatchNorm multiplies each result by.
        self.output_gain = np.ones((*self.matrix.shape[:2], 1), np.float32)
        self._all_rows, self._sum_of_all = 0, np.zeros(self._sum.shape)
        self._result_squares = np.zeros(self.output_gain.shape)
        self._median_squares = 0.0

    def add(self, given: LayerInput) -> None:
        if given.matrix.shape != self.matrix.shape:
            return
        self.peaks.add(given.x)
        self._sum_of_all += given.row_count * given.mean_row()
        self._all_rows += given.row_count
        # A depthwise layer's few columns need far fewer rows, and a variance does too.
        self.add_rows(rows := given.rows(min(2 * _BLOCK, 16 * self.block), seed=self._all_rows))
        results = self.matrix @ rows[:, :: -(-rows.shape[1] // (_BLOCK // 4))].swapaxes(1, 2)
        self._result_squares += np.square(results).mean(2, keepdims=True) * rows.shape[1]
        results += self.matrix @ self._origin.swapaxes(1, 2)
        powers = np.einsum("gor,gor->r", results, results)
        # Rows of padding, as in windows that overhang an image, are exact on any grid.
        powers = powers[powers > _PADDING * powers.max()] if powers.any() else powers
        self._median_squares += float(np.median(powers)) * rows.shape[1]

    @property
    def typical_power(self) -> float:
        """The sum of the squares of the median row's results."""
        return self._median_squares / self.count

    @property
    def mean(self) -> np.ndarray:
        """Of all rows, and not only of those that were drawn."""
        return (self._sum_of_all / self._all_rows).astype(np.float32)

    @property
    def sure_mean(self) -> np.ndarray:
        """With 0 for a mean within two standard errors of that, as from a single huge value."""
        return self.mean * (np.square(self.mean) > 4 * self.variance / self._all_rows)

    @property
    def result_variance(self) -> np.ndarray:
        """After any BatchNorm, as [groups, outputs, 1]."""
        return self._result_squares / self.count * self.output_gain**2


class Statistics:
    """By the quantizers' names, so that they also serve a plan with other rules."""

    def __init__(self) -> None:
        self.layers: dict[Hashable, LayerStatistics] = {}
        self._peaks: dict[Hashable, Peaks] = {}

    def add_peaks(self, activation: PlannedActivation, x: np.ndarray) -> None:
        self._peaks.setdefault((activation.name, activation.factors is None), Peaks()).add(x)

    def peaks(self, activation: PlannedActivation) -> Peaks | None:
        """None if it never ran."""
        if activation.reader is None:
            return self._peaks.get((activation.name, activation.factors is None))
        layer = self.layers.get(activation.reader.name)
        return None if layer is None else layer.peaks
