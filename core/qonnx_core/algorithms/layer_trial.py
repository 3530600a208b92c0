"""Try ways to quantize one layer, on a sample of its rows and of its output channels."""

import numpy as np

from qonnx_core.algorithms.layer_input import LayerInput, by_column
from qonnx_core.placement.grids import rounded, weight_grid
from qonnx_core.placement.plan import PlannedLayer
from qonnx_core.scheme.grid import Grid

_ROWS, _OUTPUTS = 512, 256


class LayerTrial:
    def __init__(self, layer: PlannedLayer, given: LayerInput) -> None:
        self._layer, self._groups = layer, given.groups
        self._kernel_size = given.weight[0, 0].size
        self._rows = given.rows(_ROWS)
        self._matrix = given.matrix[:, :: -(-given.matrix.shape[1] // _OUTPUTS)].copy()
        self._exact = self._rows @ self._matrix.swapaxes(1, 2)
        self.variance = max(float(self._exact.var(dtype=np.float64)), 1e-30)

    def error(self, factors: np.ndarray | None, grid: Grid) -> float:
        """Of the result, as a share of its variance, with this smoothing and this input grid."""
        columns = by_column(factors, self._groups, self._kernel_size)
        weight = self._rounded_weight(columns, grid.max_code)
        result = rounded(grid, self._rows * columns) @ weight.swapaxes(1, 2)
        return float(np.square(result - self._exact).mean(dtype=np.float64)) / self.variance

    def weight_error(self, factors: np.ndarray | None, max_input_code: int) -> float:
        """As a share of its power, which is what an embedding that shares it would see."""
        columns = by_column(factors, self._groups, self._kernel_size)
        errors = self._rounded_weight(columns, max_input_code) * columns - self._matrix
        return float(np.square(errors).sum() / max(np.square(self._matrix).sum(), 1e-30))

    def _rounded_weight(self, columns: np.ndarray, max_input_code: int) -> np.ndarray:
        saturating = self._layer.saturating_code and max_input_code
        return round_to_nearest(self._layer, self._matrix / columns, saturating)


def round_to_nearest(
    layer: PlannedLayer, matrix: np.ndarray, saturating_code: int | None
) -> np.ndarray:
    rows = matrix.reshape(-1, matrix.shape[2])
    grid = weight_grid(rows, layer.weight_bits, saturating_code, layer.group_size)
    return rounded(grid, rows).reshape(matrix.shape)
