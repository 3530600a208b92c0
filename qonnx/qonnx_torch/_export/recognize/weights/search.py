"""Give a placeholder to each constant that a layer multiplies by, if it is quantized."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from qonnx_core.graph.traits import Trait
from qonnx_core.memory import return_free_memory
from qonnx_core.scheme.decoding import stored_bytes
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.quantizers import EncodedWeight, WeightQuantizer
from qonnx_torch._export.capture.placeholder import PLACEHOLDER
from qonnx_torch._export.capture.program import Capture, line_of, module_of, place_of
from qonnx_torch._export.capture.provenance import History
from qonnx_torch._export.capture.rounding import operator_of
from qonnx_torch._export.recognize.constants import Constants
from qonnx_torch._export.recognize.findings import Findings, KeptInFloat
from qonnx_torch._export.recognize.symbolic.dataflow import (
    CONVOLUTIONS,
    LAYERS,
    PRODUCTS,
    has_trait,
)
from qonnx_torch._export.recognize.weights.encodings import (
    Encoding,
    recover_encoding,
    repeats_values,
    to_the_last_bit,
)
from qonnx_torch._export.recognize.weights.stored_form import recover_stored_form
from qonnx_torch._export.recognize.weights.uniform import recover_grid
from qonnx_torch._layers.recurrent import RECURRENT_LAYER

aten = torch.ops.aten

_NO_GRID = (
    "it fits no grid of 16 bits or fewer, for the tensor, for each channel or in blocks, and no "
    "codebook. Quantize it uniformly, for each output channel."
)
_STORED_SMALL = (
    "its values are not evenly spaced along an axis, so it has no DQ. The file keeps it small, "
    "and decodes it at load. For QDQ, quantize it uniformly."
)

_RECURRENT = (
    RECURRENT_LAYER.overloadpacket,
    aten.lstm_cell,
    aten.gru_cell,
    aten.rnn_tanh_cell,
    aten.rnn_relu_cell,
)
_LOOKUPS = (aten.index, aten.index_select, aten.embedding_bag, aten._embedding_bag)

Found = tuple[Grid, np.ndarray] | Encoding | None


def find_weights(capture: Capture, constants: Constants, findings: Findings, exact: bool) -> None:
    for node, tensor in constants.values.items():
        if tensor.dtype == torch.int8:
            _find_integer_weights(capture, node, tensor.numpy())
        if tensor.dtype != torch.float32 or tensor.ndim < 2:
            continue
        history = constants.histories[node]
        users = [
            user
            for user in node.users
            if user.target is not PLACEHOLDER and user not in constants.values
        ]
        line = history.decoded_at if history.rounded_at is None else history.rounded_at
        # Many float tables are looked up, so that alone makes no weight.
        readers = (*LAYERS, *_RECURRENT, aten.embedding, *(() if line is None else _LOOKUPS))
        layer = next(filter(None, (_layer_of(user, node, readers) for user in users)), None)
        # A scale or a bias has one axis at most.
        is_matrix = history.rounded_at is not None and sum(size > 1 for size in tensor.shape) > 1
        if not users or (layer is None and not is_matrix):
            continue
        values = tensor.numpy()
        found = _recover(values, _channel_axes(layer, tensor), history)
        if isinstance(found, Encoding) and (exact or layer is None):
            found = to_the_last_bit(found, values)
        return_free_memory(values.nbytes)
        if found is None and line is None and not _is_clustered(values):
            if repeats_values(values):
                findings.suspects.append(f"the weight {place_of(users[0])}")
            continue
        for user in users if found else users[:1]:
            name, at = capture.names.unique(module_of(user), "weight"), line or line_of(user)
            quantizer: WeightQuantizer | EncodedWeight
            if found is None:
                findings.kept.append(KeptInFloat(name, at, _NO_GRID))
                continue
            if isinstance(found, Encoding):
                quantizer = EncodedWeight(name, at, found.decoding, found.description)
                if not found.is_uniform:
                    findings.kept.append(KeptInFloat(name, at, _STORED_SMALL))
            else:
                quantizer = WeightQuantizer(name, at, *found, values)
            capture.replace(node, capture.placeholder(node, quantizer), only_in=user)


def _recover(values: np.ndarray, axes: list[int], history: History) -> Found:
    """The best form first: the one that integer kernels take, and then the smallest."""
    was_rounded = history.rounded_at is not None
    on_grid = recover_grid(values, axes, was_rounded)
    if on_grid is not None and on_grid[0].max_code < 256:
        return on_grid
    is_known = was_rounded or history.decoded_at is not None
    if not is_known and not repeats_values(values):
        return on_grid
    derivation = history.derivation if is_known else None
    sources = derivation.sources() if derivation else []
    sizes = [x.numel() if isinstance(x, Tensor) else x.size for x in sources]
    indices = [
        x.numpy()
        for x in sources
        if type(x) is Tensor and x.dtype in (torch.int32, torch.int64) and x.ndim == 1
    ]
    found = recover_encoding(values, sizes, indices)
    if derivation is not None and not (found and found.is_uniform) and (found or not on_grid):
        stored = recover_stored_form(values, derivation)
        # A codebook is the plainer form, unless it is much larger.
        if stored and (
            not found or stored_bytes(stored.decoding) < 0.8 * stored_bytes(found.decoding)
        ):
            found = stored
    return found or on_grid


def _find_integer_weights(capture: Capture, node: fx.Node, values: np.ndarray) -> None:
    """The weight of an integer product is its own codes."""
    grid = Grid.of_scale(1, -128, 127)
    for user in list(node.users):
        if operator_of(user) is aten._int_mm and user.args[0] is not node:
            name = capture.names.unique(module_of(user), "weight")
            quantizer = WeightQuantizer(name, None, grid, grid.codes(values), values)
            capture.replace(node, capture.placeholder(node, quantizer), only_in=user)


def _layer_of(user: fx.Node, operand: fx.Node, readers: tuple[Any, ...]) -> fx.Node | None:
    operator = operator_of(user)
    if has_trait(user, Trait.REARRANGES):
        return next(filter(None, (_layer_of(later, user, readers) for later in user.users)), None)
    is_bias = operator is aten.addmm and user.args[0] is operand
    return user if operator in readers and not is_bias else None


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
