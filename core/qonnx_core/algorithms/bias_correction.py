"""Take from each layer's bias the mean error that rounding adds to each of its channels."""

import numpy as np

from qonnx_core.algorithms.layer_noise import columns_of, round_to_nearest
from qonnx_core.algorithms.statistics import LayerStatistics
from qonnx_core.placement.grids import rounded
from qonnx_core.placement.plan import PlannedLayer


def correct_for_weight(layer: PlannedLayer, seen: LayerStatistics) -> None:
    columns = columns_of(seen, layer.smoothing)
    matrix = seen.matrix / columns
    if layer.fitted is None:
        levels = round_to_nearest(layer, matrix, layer.saturating_code)
    else:
        levels = rounded(layer.fitted.grid, layer.fitted.values).reshape(matrix.shape)
    layer.bias = ((matrix - levels) @ (seen.sure_mean * columns).swapaxes(1, 2)).ravel()


def correct_for_errors(layer: PlannedLayer, errors: np.ndarray) -> None:
    """`errors` has, for each of some batches, what each channel lacks of its mean in float."""
    if len(errors) > 2 and np.isfinite(errors).all():
        mean, chance = errors.mean(0), errors.var(0, ddof=1) / len(errors)
        # A mean within two standard errors of zero may be chance.
        share = 1 - 4 * chance / np.maximum(np.square(mean), 2.0**-200)
        layer.bias = (layer.bias + mean * share.clip(min=0)).astype(np.float32)
