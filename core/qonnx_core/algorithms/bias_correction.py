"""Take from each layer's bias the mean error that rounding adds to each of its channels."""

import numpy as np

from qonnx_core.algorithms.layer_noise import columns_of, round_to_nearest
from qonnx_core.algorithms.runner import Runner
from qonnx_core.algorithms.statistics import LayerStatistics
from qonnx_core.placement.grids import rounded
from qonnx_core.placement.plan import PlannedLayer

# The mean errors are measured on so many samples, in so many batches.
_SAMPLES, _PIECES = 24, 12


def correct_for_weight(layer: PlannedLayer, seen: LayerStatistics) -> None:
    columns = columns_of(seen, layer.smoothing)
    matrix = seen.matrix / columns
    if layer.fitted is None:
        levels = round_to_nearest(layer, matrix, layer.saturating_code)
    else:
        levels = rounded(layer.fitted.grid, layer.fitted.values).reshape(matrix.shape)
    layer.bias = ((matrix - levels) @ (seen.mean * columns).swapaxes(1, 2)).ravel()


def correct_for_activations(runner: Runner) -> None:
    """A swish or a gate can leave a channel within one step, where it always rounds the same way.

    That shows only as the model runs. Other models lose by it: their mean errors come from a few
    active pixels, and a bias would spread them over all.
    """
    layers = [layer for layer in runner.plan.layers if layer.bias is not None]
    is_done = any(layer.rounding == "gptq" for layer in layers)
    if not layers or is_done or not runner.plan.has_ranges_around_swishes:
        return
    batches = runner.data.shown(runner.few_samples(_SAMPLES, _PIECES), "Correcting biases")
    found = list(runner.mean_errors(batches))
    for layer in layers:
        errors = np.array([each[layer] for each in found if layer in each], np.float64)
        if len(errors) > 2 and np.isfinite(errors).all():
            mean, chance = errors.mean(0), errors.var(0, ddof=1) / len(errors)
            # A mean within two standard errors of zero may be chance.
            share = 1 - 4 * chance / np.maximum(np.square(mean), 2.0**-200)
            layer.bias = (layer.bias + mean * share.clip(min=0)).astype(np.float32)
