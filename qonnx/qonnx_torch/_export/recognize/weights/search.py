"""Give a placeholder to each constant that a layer multiplies by, if its values lie on a grid."""

import numpy as np
import torch
from torch import Tensor, fx

from qonnx_core.graph.traits import Trait
from qonnx_core.memory import return_free_memory
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.quantizers import WeightQuantizer
from qonnx_torch._export.capture.placeholder import PLACEHOLDER
from qonnx_torch._export.capture.program import Capture, line_of, module_of
from qonnx_torch._export.capture.rounding import operator_of
from qonnx_torch._export.recognize.constants import Constants
from qonnx_torch._export.recognize.findings import KeptInFloat
from qonnx_torch._export.recognize.symbolic.dataflow import (
    CONVOLUTIONS,
    LAYERS,
    PRODUCTS,
    has_trait,
)
from qonnx_torch._export.recognize.weights.uniform import recover_grid

aten = torch.ops.aten

_NO_GRID = (
    "its values are not evenly spaced with one scale for the tensor or for each channel, in 16 "
    "bits or fewer. Quantize it uniformly, for each output channel."
)


def find_weights(capture: Capture, constants: Constants) -> list[KeptInFloat]:
    """Return the weights that were rounded, but not to a grid that the file can hold."""
    kept = []
    for node, tensor in constants.values.items():
        if tensor.dtype == torch.int8:
            _find_integer_weights(capture, node, tensor.numpy())
        if tensor.dtype != torch.float32 or tensor.ndim < 2:
            continue
        line = constants.rounded_at.get(node)
        users = [
            user
            for user in node.users
            if user.target is not PLACEHOLDER and user not in constants.values
        ]
        layer = next(filter(None, (_layer_of(user, node) for user in users)), None)
        # A scale or a bias has one axis at most.
        is_matrix = line is not None and sum(size > 1 for size in tensor.shape) > 1
        if not users or (layer is None and not is_matrix):
            continue
        values = tensor.numpy()
        found = recover_grid(values, _channel_axes(layer, tensor), line is not None)
        return_free_memory(values.nbytes)
        if found is None and line is None and not _is_clustered(values):
            continue
        for user in users if found else users[:1]:
            name = capture.names.unique(module_of(user), "weight")
            if found is None:
                kept.append(KeptInFloat(name, line or line_of(user), _NO_GRID))
            else:
                quantizer = WeightQuantizer(name, line or line_of(user), *found, values)
                capture.replace(node, capture.placeholder(node, quantizer), only_in=user)
    return kept


def _find_integer_weights(capture: Capture, node: fx.Node, values: np.ndarray) -> None:
    """The weight of an integer product is its own codes."""
    grid = Grid.of_scale(1, -128, 127)
    for user in list(node.users):
        if operator_of(user) is aten._int_mm and user.args[0] is not node:
            name = capture.names.unique(module_of(user), "weight")
            quantizer = WeightQuantizer(name, None, grid, grid.codes(values), values)
            capture.replace(node, capture.placeholder(node, quantizer), only_in=user)


def _layer_of(user: fx.Node, operand: fx.Node) -> fx.Node | None:
    operator = operator_of(user)
    if has_trait(user, Trait.REARRANGES):
        return next(filter(None, (_layer_of(later, user) for later in user.users)), None)
    is_bias = operator is aten.addmm and user.args[0] is operand
    return user if operator in (*LAYERS, aten.embedding) and not is_bias else None


def _channel_axes(layer: fx.Node | None, weight: Tensor) -> list[int]:
    """With the axis of the layer's outputs first."""
    operator = layer and operator_of(layer)
    if operator in CONVOLUTIONS:
        return [1, 0] if "transpose" in str(operator) else [0, 1]
    return [weight.ndim - 1, 0] if operator in PRODUCTS else [0, weight.ndim - 1]


def _is_clustered(values: np.ndarray) -> bool:
    """Whether it repeats a few values, as a weight from a codebook does."""
    sample = values.ravel()[:: max(1, values.size // 4096)]
    sample = sample[sample != 0]
    return 2 <= len(np.unique(sample)) <= min(256, len(sample) / 8)
