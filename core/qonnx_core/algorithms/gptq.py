"""GPTQ (Frantar et al., arXiv 2210.17323): round each weight so as to make up for earlier errors.

At 8 bits each layer is rounded by itself, from the statistics of its float inputs. With fewer, the
layers go in order. Each then sees the inputs of the model as it is quantized so far, and aims at
the results of the float one, so that it also makes up for the layers before it.
"""

import numpy as np

from qonnx_core.algorithms.balancing import WORTHWHILE
from qonnx_core.algorithms.layer_noise import columns_of
from qonnx_core.algorithms.linalg import solve_factored, upper_factor
from qonnx_core.algorithms.moments import Moments, PairedMoments
from qonnx_core.algorithms.statistics import LayerStatistics
from qonnx_core.placement.grids import grid_with_step, rounded, two_largest
from qonnx_core.placement.plan import FittedWeight, PlannedLayer
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.saturation import INT16_MAX

# Added to the Hessian's diagonal: this share of its mean, and the next of itself if there are as
# many rows as columns. With few rows, the correlations are mostly chance.
_DAMPING, _SHRINKAGE = 0.01, 0.12
# The steps to try, as multiples of the one for rounding to nearest.
_CLIPPED_STEPS = np.linspace(0.7, 1.5, 17)
_UNCLIPPED_STEPS = np.linspace(0.6, 1, 11)
# Columns that are rounded between two products with the errors of all earlier ones.
_BLOCK = 32
# How far from its level, in steps, a fitted weight may stay. Training goes on from there.
_MARGIN = 0.4


def round_alone(layer: PlannedLayer, seen: LayerStatistics) -> FittedWeight | None:
    """None if the inputs are too few, or too little correlated, for it to pay."""
    factors = np.broadcast_to(columns_of(seen, layer.smoothing), seen.mean.shape)
    hessian, scales = seen.covariance(about_zero=layer.bias is None), seen.in_blocks(factors)
    if seen.count < hessian.shape[1] / 2:
        return None
    hessian *= scales * scales.swapaxes(1, 2)
    diagonal, order, upper = _factored(hessian, seen.count)
    # Of each column's error, what the later ones cannot make up for.
    if np.square(upper.diagonal(0, 1, 2)).sum() > WORTHWHILE * diagonal.sum():
        return None
    rows = (seen.matrix / factors).reshape(-1, factors.shape[2])
    grid = layer.grid(rows, layer.saturating_code)
    return _fitted(layer, seen, rows, grid, order, upper)


def round_to_float_results(layer: PlannedLayer, seen: PairedMoments) -> None:
    """Set the layer's weight, and its bias if it has one. That takes care of the means."""
    about_zero, weight = layer.bias is None, seen.matrix.copy()
    diagonal, order, upper = _factored(seen.covariance(about_zero), seen.count)
    # Least squares moves the weight towards the float results.
    weight[:, :, order] += solve_factored(upper, seen.pull(about_zero)[:, order]).swapaxes(1, 2)
    rows, grid = weight.reshape(-1, weight.shape[2]), _least_error_grid(layer, weight, diagonal)
    layer.fitted = _fitted(layer, seen, rows, grid, order, upper)
    if layer.bias is not None:
        errors = seen.matrix - rounded(grid, layer.fitted.values).reshape(weight.shape)
        layer.bias = (seen.mean @ errors.swapaxes(1, 2) + seen.mean_lack).ravel()


def _factored(hessian: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Its damped diagonal, the order of the columns, and its upper factor in that order."""
    index = np.arange(columns := hessian.shape[1])
    diagonal = hessian[:, index, index].clip(min=0)
    damping = _DAMPING * diagonal.mean(1, keepdims=True)
    diagonal = diagonal * (1 + _SHRINKAGE * columns / rows) + damping
    hessian[:, index, index] = np.where(diagonal > 0, diagonal, 2.0**-100)
    # The columns that matter most go first, while most others are left to make up for them.
    order = np.argsort(-diagonal.sum(0), kind="stable")
    return diagonal, order, upper_factor(hessian.take(order, 1).take(order, 2))


def _fitted(
    layer: PlannedLayer,
    seen: Moments,
    rows: np.ndarray,
    grid: Grid,
    order: np.ndarray,
    upper: np.ndarray,
) -> FittedWeight:
    def by_column(array: np.ndarray) -> np.ndarray:
        whole = np.broadcast_to(array, rows.shape).reshape(seen.matrix.shape)
        return np.ascontiguousarray(seen.in_blocks(whole, "edge").swapaxes(1, 2)[:, order], "f")

    step, offset = (grid.spread(array, rows.shape) for array in (grid.scale, grid.offset))
    bounds = _CodeBounds(rows, layer.saturating_code).on(grid)
    moved = _round_columns(upper, *map(by_column, (grid.positions(rows), step, *bounds)))
    moved = seen.from_blocks(moved[:, np.argsort(order)].swapaxes(1, 2)).reshape(rows.shape)
    return FittedWeight(moved * step + offset, grid)


def _round_columns(
    upper: np.ndarray, positions: np.ndarray, step: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Where each weight ends up, in steps. All but `upper` are [groups, columns, outputs].

    The error of the results is `|(weight - rounded) @ upper|`. Its j-th term depends on the first
    j columns alone, so each column is rounded to keep its own term small.
    """
    columns = positions.shape[1]
    feedback = (upper / upper.diagonal(0, 1, 2)[:, None]).swapaxes(1, 2)
    errors, moved = np.zeros_like(positions), np.empty_like(positions)
    for start in range(0, columns, _BLOCK):
        own = slice(start, start + _BLOCK)
        earlier = feedback[:, own, :start] @ errors[:, :start]
        within = np.ascontiguousarray(feedback[:, own, own])
        for i, j in enumerate(range(columns)[own]):
            owed = earlier[:, i] + (within[:, i : i + 1, :i] @ errors[:, start:j])[:, 0]
            moved[:, j] = wanted = positions[:, j] + owed / step[:, j]
            code = np.minimum(np.maximum(np.rint(wanted), low[:, j]), high[:, j])
            errors[:, j] = (positions[:, j] - code) * step[:, j]
    codes = np.rint(moved).clip(low, high)
    return codes + (moved - codes).clip(-_MARGIN, _MARGIN)


def _least_error_grid(layer: PlannedLayer, weight: np.ndarray, importance: np.ndarray) -> Grid:
    """Each scale with the least squared error, weighted by the size of each column's input."""
    rows, bits, size = weight.reshape(-1, weight.shape[2]), layer.weight_bits, layer.group_size
    start = layer.grid(rows, layer.saturating_code)
    bounds, starts = (
        _CodeBounds(rows, layer.saturating_code),
        np.arange(0, rows.shape[1], size or 1),
    )
    is_clipped = start.rounding is Rounding.HALF_UP or start.max_code == 2
    shares = _CLIPPED_STEPS if is_clipped else _UNCLIPPED_STEPS
    importance, errors = (importance / max(importance.max(), 2.0**-100)).astype(np.float32), []
    for share in shares:
        grid = grid_with_step(start.scale * share, bits, size, layer.needs_zero)
        positions = grid.positions(rows)
        squares = np.square(positions - np.rint(positions).clip(*bounds.on(grid)))
        if size:
            weighted = (squares.reshape(weight.shape) * importance[:, None]).reshape(rows.shape)
            errors.append(share**2 * np.add.reduceat(weighted, starts, 1))
        else:
            errors.append(
                share**2 * (squares.reshape(weight.shape) @ importance[..., None]).ravel()
            )
    return grid_with_step(start.scale * shares[np.argmin(errors, 0)], bits, size, layer.needs_zero)


class _CodeBounds:
    """Bounds for each weight's code, within which no two of one sign can saturate."""

    def __init__(self, rows: np.ndarray, saturating_code: int | None) -> None:
        self._shape = rows.shape
        self._pair = INT16_MAX // saturating_code if saturating_code else 0
        sides = (-rows, rows) if self._pair else ()
        self._sides = [(two_largest(side), side.argmax(1)) for side in sides]

    def on(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        if not self._pair:
            return np.array(grid.qmin, np.float32), np.array(grid.qmax, np.float32)
        sizes = []
        for largest, column in self._sides:
            second, first = np.rint(largest / grid.scale[:, None]).T
            # The largest weight takes what the second leaves it, and all others the rest.
            own = np.minimum(first, self._pair - second).clip(self._pair // 2, grid.qmax)
            size = np.minimum(self._pair - own, own)[:, None].repeat(self._shape[1], 1)
            size[np.arange(len(size)), column] = own
            sizes.append(size)
        return -sizes[0], sizes[1]
