"""The means and the products of a layer's inputs, summed in memory that no batch adds to."""

from collections.abc import Iterable

import numpy as np

from qonnx_core.algorithms.layer_input import LayerInput

# How many rows are drawn: this many for each column, within these bounds.
_ROWS_PER_COLUMN, _FEWEST_ROWS, _MOST_ROWS = 12, 2**14, 40_000
# Rows wait until there are this many, since each product passes over the whole Hessian.
_ROWS_AT_ONCE = 2048


class InputMoments:
    """Of X, the quantized rows, and of D, what those lack of the float rows.

    If `is_centred`, the products leave out the means, which a bias can take care of.
    """

    def __init__(
        self, calls: Iterable[tuple[LayerInput, LayerInput]], count: int, is_centred: bool
    ) -> None:
        self.row_count, self._is_centred = 0, is_centred
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        for seed, (quantized, exact) in enumerate(calls):
            if not self.row_count:
                self._start(quantized)
            elif quantized.matrix.shape != self.matrix.shape:
                continue
            wanted = np.clip(_ROWS_PER_COLUMN * self.matrix.shape[2], _FEWEST_ROWS, _MOST_ROWS)
            rows, lack = (given.rows(-(-wanted // count), seed) for given in (quantized, exact))
            lack -= rows
            rows -= self._origin
            self._waiting.append((rows, lack))
            self._row_sum += rows.sum(1, np.float64, keepdims=True)
            self._lack_sum += lack.sum(1, np.float64, keepdims=True)
            self.row_count += rows.shape[1]
            if sum(rows.shape[1] for rows, _ in self._waiting) >= _ROWS_AT_ONCE:
                self._multiply()

    def _start(self, given: LayerInput) -> None:
        self.matrix = given.matrix
        groups, _, columns = self.matrix.shape
        # Products about a point near the mean lose nothing to cancellation in float32.
        self._origin = given.mean_row().astype(np.float32) * self._is_centred
        self._row_sum, self._lack_sum = np.zeros((2, groups, 1, columns))
        self._hessian = np.zeros((groups, columns, columns), np.float32)
        self._pull = np.zeros_like(self.matrix.swapaxes(1, 2), order="C")

    def _multiply(self) -> None:
        if self._waiting:
            rows, lack = (np.concatenate(each, 1) for each in zip(*self._waiting, strict=True))
            self._waiting.clear()
            columns, weight = rows.swapaxes(1, 2), self.matrix.swapaxes(1, 2)
            self._hessian += columns @ rows
            self._pull += columns @ (lack @ weight)

    def hessian_and_pull(self) -> tuple[np.ndarray, np.ndarray]:
        """`X.T @ X`, and `X.T @ D @ matrix.T`, for each group. This can be asked once."""
        self._multiply()
        if self._is_centred:
            mean = (self._row_sum / self.row_count).astype(np.float32).swapaxes(1, 2)
            self._hessian -= mean * self._row_sum.astype(np.float32)
            self._pull -= mean * (self._lack_sum.astype(np.float32) @ self.matrix.swapaxes(1, 2))
        return vars(self).pop("_hessian"), self._pull

    def mean_error(self, rounded: np.ndarray) -> np.ndarray:
        """What each output channel lacks, on average, with this weight in place of `matrix`."""
        mean, lack = self._origin + self._row_sum / self.row_count, self._lack_sum / self.row_count
        errors = (self.matrix - rounded) @ mean.swapaxes(1, 2) + self.matrix @ lack.swapaxes(1, 2)
        return errors.astype(np.float32).ravel()
