"""GPTQ (Frantar et al., arXiv 2210.17323): round each weight so as to make up for earlier errors.

The layers go in order. Each sees the inputs of the model as it is quantized so far, and aims at
the results of the float one. So it also makes up for the layers before it, as does its bias.
"""

import numpy as np

from qonnx_core.algorithms.calibration import Calibration
from qonnx_core.algorithms.input_moments import InputMoments
from qonnx_core.algorithms.linalg import solve_factored, upper_factor
from qonnx_core.algorithms.sqnr import RUINED, badness, worst_score
from qonnx_core.placement.grids import grid_with_step, rounded, two_largest, weight_grid
from qonnx_core.placement.plan import FittedWeight, PlannedLayer
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.saturation import INT16_MAX

# At 8 bits it is tried on a model whose SQNR lies between these. A ruined model needs more
# precision, and a close fit to the sample would only hide that.
_WORTH_A_TRY = (RUINED, 35)
# A layer then needs this many rows for each column, if other batches can show a bad fit.
_ROWS_IF_HELD_OUT = 0.5
# Otherwise it needs this many, as it does to make up for earlier layers: at 8 bits their errors
# are mostly noise, to which fewer rows would be overfitted.
_ROWS_TO_GENERALIZE = 8
# It has to lower the noise: to this share, if that is measured on the batches of the fit.
_WORTHWHILE = 0.9
# Added to the Hessian's diagonal: this share of its mean, and the next of itself if there are as
# many rows as columns. With few rows, the correlations are mostly chance.
_DAMPING, _SHRINKAGE = 0.01, 0.12
# The steps to try, as multiples of the one for rounding to nearest.
_CLIPPED_STEPS = np.linspace(0.7, 1.5, 17)
_UNCLIPPED_STEPS = np.linspace(0.6, 1, 11)
# Columns that are rounded between two products with the errors of all earlier ones.
_BLOCK = 128
# How far from its level, in steps, a fitted weight may stay. Training goes on from there.
_MARGIN = 0.4


def round_with_gptq(calibration: Calibration) -> None:
    layers = [layer for layer in calibration.plan.layers if layer.rounding != "nearest"]
    if not any(layer.rounding == "auto" for layer in layers):
        _fit_in_sequence(calibration, layers)
        return
    before = calibration.measure().values()
    if not _WORTH_A_TRY[0] <= worst_score(before) < _WORTH_A_TRY[1]:
        return
    biases = [layer.bias for layer in layers]
    _fit_in_sequence(calibration, layers)
    broken, noise = badness(before)
    share = 1 if calibration.runner.holds_out else _WORTHWHILE
    if badness(calibration.measure().values()) >= (broken, share * noise):
        for layer, bias in zip(layers, biases, strict=True):
            layer.fitted, layer.bias = None, bias


def _fit_in_sequence(calibration: Calibration, layers: list[PlannedLayer]) -> None:
    least = _ROWS_IF_HELD_OUT if calibration.runner.holds_out else _ROWS_TO_GENERALIZE
    for layer, count, calls in calibration.runner.in_sequence(layers):
        moments = InputMoments(calls, count, is_centred=layer.bias is not None)
        if not moments.row_count:
            continue
        shape = moments.matrix.shape
        if layer.rounding == "auto" and moments.row_count < least * shape[2]:
            continue
        # Not even the bias then makes up for earlier layers. It would spread the errors of a few
        # active positions over all others, and with sparse activations that grows with depth.
        if layer.rounding == "auto" and moments.row_count < _ROWS_TO_GENERALIZE * shape[2]:
            moments.forget_earlier_errors()
        layer.fitted = fitted = _fit(layer, moments)
        if layer.bias is not None:
            layer.bias = moments.mean_error(rounded(fitted.grid, fitted.values).reshape(shape))


def _fit(layer: PlannedLayer, moments: InputMoments) -> FittedWeight:
    hessian, pull = moments.hessian_and_pull()
    groups, _, columns = shape = moments.matrix.shape
    index = np.arange(columns)
    diagonal = hessian[:, index, index]
    damping = _DAMPING * diagonal.mean(1, keepdims=True)
    diagonal = diagonal * (1 + _SHRINKAGE * columns / moments.row_count) + damping
    diagonal[diagonal == 0] = 1
    hessian[:, index, index] = diagonal
    # The columns that matter most go first, while most others are left to make up for them.
    order = np.argsort(-diagonal.sum(0), kind="stable")
    upper = upper_factor(hessian.take(order, 1).take(order, 2))
    del hessian

    # Least squares moves the weight towards the float results.
    weight = moments.matrix.copy()
    weight[:, :, order] += solve_factored(upper, pull[:, order]).swapaxes(1, 2)
    rows = weight.reshape(-1, columns)
    grid = _least_error_grid(layer, weight, diagonal)
    step = grid.spread(grid.scale, rows.shape)
    positions = grid.positions(rows)
    low, high = _CodeBounds(rows, layer.saturating_code).on(grid)

    def by_column(array: np.ndarray) -> np.ndarray:
        array = np.broadcast_to(array, rows.shape).reshape(shape)
        return np.ascontiguousarray(array.swapaxes(1, 2)[:, order], np.float32)

    moved = np.empty((groups, columns, shape[1]), np.float32)
    moved[:, order] = _round_columns(upper, *map(by_column, (positions, step, low, high)))
    moved = moved.swapaxes(1, 2).reshape(rows.shape)
    return FittedWeight(moved * step + grid.spread(grid.offset, rows.shape), grid)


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
    start = weight_grid(rows, bits, layer.saturating_code, size)
    bounds, starts = (
        _CodeBounds(rows, layer.saturating_code),
        np.arange(0, rows.shape[1], size or 1),
    )
    shares = _CLIPPED_STEPS if start.rounding is Rounding.HALF_UP else _UNCLIPPED_STEPS
    importance, errors = (importance / importance.max()).astype(np.float32), []
    for share in shares:
        grid = grid_with_step(start.scale * share, bits, size)
        positions = grid.positions(rows)
        squares = np.square(positions - np.rint(positions).clip(*bounds.on(grid)))
        if size:
            weighted = (squares.reshape(weight.shape) * importance[:, None]).reshape(rows.shape)
            errors.append(share**2 * np.add.reduceat(weighted, starts, 1))
        else:
            errors.append(
                share**2 * (squares.reshape(weight.shape) @ importance[..., None]).ravel()
            )
    return grid_with_step(start.scale * shares[np.argmin(errors, 0)], bits, size)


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
