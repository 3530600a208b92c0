"""The means and covariances of the rows that a layer multiplies, in memory that no row adds to."""

import numpy as np

from qonnx_core.algorithms.layer_input import LayerInput


class Moments:
    """Rows are [groups, rows, columns]. Columns are correlated only within blocks."""

    def __init__(self, given: LayerInput, most_columns: int, with_covariance: bool = True) -> None:
        self.matrix, self.count, self.has_covariance = given.matrix, 0, with_covariance
        groups, _, columns = self.matrix.shape
        blocks = -(-columns // most_columns)
        self.block = -(-columns // blocks)
        # Products about a point near the mean lose nothing to cancellation in float32.
        self._origin = given.mean_row().astype(np.float32)
        self._sum, self._squares = np.zeros((2, groups, 1, columns))
        self._products = np.zeros((groups * blocks, *[self.block * with_covariance] * 2), "f")

    def add_rows(self, rows: np.ndarray) -> None:
        """It takes the origin from `rows`, in place."""
        rows -= self._origin
        self.count += rows.shape[1]
        self._sum += rows.sum(1, np.float64, keepdims=True)
        self._squares += np.einsum("grc,grc->gc", rows, rows)[:, None]
        if self.has_covariance:
            blocks = self.in_blocks(rows)
            self._products += blocks.swapaxes(1, 2) @ blocks

    @property
    def _shift(self) -> np.ndarray:
        return (self._sum / self.count).astype(np.float32)

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._shift

    @property
    def variance(self) -> np.ndarray:
        return (self._squares / self.count - np.square(self._shift)).clip(min=0).astype(np.float32)

    def covariance(self, about_zero: bool) -> np.ndarray:
        """As [groups * blocks, block, block]."""
        shift, mean = self.in_blocks(self._shift), self.in_blocks(self.mean)
        covariance = self._products / self.count - shift.swapaxes(1, 2) * shift
        # If the rows are all alike, that is float noise. This keeps it positive definite.
        index = np.arange(self.block)
        covariance[:, index, index] += 2.0**-20 * self.block * np.square(shift[:, 0])
        return covariance + mean.swapaxes(1, 2) * mean if about_zero else covariance

    def in_blocks(self, array: np.ndarray, mode: str = "constant") -> np.ndarray:
        """From [groups, rows, columns] to [groups * blocks, rows, block], padded with zeros."""
        groups, rows, columns = array.shape
        if missing := -columns % self.block:
            array = np.pad(array, ((0, 0), (0, 0), (0, missing)), mode)  # type: ignore[call-overload]
        blocks = array.reshape(groups, rows, -1, self.block).swapaxes(1, 2)
        return blocks.reshape(-1, rows, self.block)

    def from_blocks(self, blocks: np.ndarray) -> np.ndarray:
        groups, rows, columns = self.matrix.shape
        joined = blocks.reshape(groups, -1, rows, self.block).swapaxes(1, 2)
        return joined.reshape(groups, rows, -1)[:, :, :columns]


class PairedMoments(Moments):
    """Of the rows in the quantized model, and of what their results lack of those in float."""

    def __init__(self, given: LayerInput) -> None:
        super().__init__(given, given.matrix.shape[2])
        self._lack = np.zeros((len(self.matrix), 1, self.matrix.shape[1]))
        self._pull = np.zeros_like(self.matrix.swapaxes(1, 2), order="C")

    def add_pair(self, rows: np.ndarray, exact_rows: np.ndarray) -> None:
        lack = (exact_rows - rows) @ self.matrix.swapaxes(1, 2)
        self.add_rows(rows)
        self._lack += lack.sum(1, np.float64, keepdims=True)
        self._pull += rows.swapaxes(1, 2) @ lack

    @property
    def mean_lack(self) -> np.ndarray:
        return (self._lack / self.count).astype(np.float32)

    def pull(self, about_zero: bool) -> np.ndarray:
        """The covariance of each column with what each output lacks."""
        centre = -self._origin if about_zero else self._shift
        return self._pull / self.count - centre.swapaxes(1, 2) * self.mean_lack
