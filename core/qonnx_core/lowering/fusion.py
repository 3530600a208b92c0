"""Decide whether a quantizer can be the last step of an integer layer, and at what cost.

Q rounds to nearest, ties to even, around a whole zero point. The layer's bias makes up for any
other rounding or offset, as finely as an int32 bias can.
"""

from copy import copy
from dataclasses import dataclass

import numpy as np

from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.placeholders import ActivationPlaceholder
from qonnx_core.scheme.grid import Rounding

# The largest share of codes that fusing may move by one step.
_RARE = 0.04
_SAMPLES = 2**14


@dataclass(frozen=True)
class Fusion:
    weight: IntegerWeight
    bias: np.ndarray
    # The share of codes that it moves, for values spread evenly over the grid.
    moved: float


def plan_fusion(
    layer: FoldedLayer,
    weight: IntegerWeight,
    source: ActivationPlaceholder,
    target: ActivationPlaceholder,
) -> Fusion | None:
    grid = target.grid
    if grid.axis is not None or grid.max_code > 255 or not target.has_even_thresholds:
        return None
    step, input_scale = float(grid.scale), float(source.grid.level_scale)
    correction = (grid.qmin + target.input_zero_point) * step + float(grid.offset)
    correction += step / 2 if grid.rounding is Rounding.FLOOR else 0
    bias = layer.bias - correction
    takes_bias = layer.node.op_type != "MatMul"
    if bias.any() and not takes_bias:
        return None

    accumulator_scale = np.abs(weight.scale) * input_scale + 0 * bias
    # With powers of two as scales, whole sums fall right on the thresholds, and ties are common.
    has_ties = (
        _is_whole(step / accumulator_scale)
        & _is_whole((bias + step / 2) / accumulator_scale)
        & takes_bias
    )
    weight = copy(weight)
    if bias.any() or has_ties.any():
        weight.refine(source.grid.max_code)
        if np.abs(weight.scale).max() * input_scale > step:
            return None
        weight.make_room_for(bias, input_scale)
    fine = np.abs(weight.scale) * input_scale + 0 * bias
    # The least change of a finer bias then sends all ties the way that the model does.
    nudge = np.where(has_ties & (fine < accumulator_scale), fine, 0)
    biases = np.stack([bias, bias + nudge, bias - nudge] if nudge.any() else [bias])
    moved = _moved(layer.bias, accumulator_scale, np.rint(biases / fine) * fine, target)
    best = moved.argmin(axis=0), np.arange(len(bias))
    share = float(moved[best].mean())
    return Fusion(weight, biases[best], share) if share <= _RARE else None


def _moved(
    bias: np.ndarray,
    accumulator_scale: np.ndarray,
    stored: np.ndarray,
    target: ActivationPlaceholder,
) -> np.ndarray:
    """For each row of `stored` biases and each channel, the share of codes that would differ."""
    grid = target.grid
    steps = np.random.default_rng(0).uniform(
        grid.qmin, grid.qmax + 1, (max(64, _SAMPLES // len(bias)), len(bias))
    )
    sums = (
        np.rint((steps * grid.scale + grid.offset - bias) / accumulator_scale) * accumulator_scale
    )
    wanted = target.codes((sums + bias).astype(np.float32))
    positions = ((sums + stored[:, None]) / grid.scale).astype(np.float32)
    codes = np.clip(np.rint(positions) + target.input_zero_point, 0, grid.max_code)
    return (codes != wanted).mean(axis=1)


def _is_whole(ratio: np.ndarray) -> np.ndarray:
    return np.abs(ratio - np.rint(ratio)) < 2.0**-10
