"""Translate a float recurrent layer to ONNX's LSTM, GRU or RNN."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnxscript import opset18

from qonnx_torch._layers.recurrent import RECURRENT_LAYER

# Its annotations take no Python lists, although it does.
op: Any = opset18

# Where each of ONNX's gates lies among PyTorch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


def _translate(x: Any, states: Any, weights: Any, lengths: Any, cell: str) -> list[Any]:
    directions, _, hidden = states[0].shape
    count = len(weights) // directions

    def stacked(kind: int) -> Any:
        rows = [
            op.Slice(weight, [gate * hidden], [(gate + 1) * hidden], [0])
            for weight in weights[kind::count]
            for gate in _GATES[cell]
        ]
        shape = [directions, -1, *list(weights[kind].shape)[1:]]
        return op.Reshape(op.Concat(*rows, axis=0), shape)

    bias = op.Concat(stacked(2), stacked(3), axis=1) if count == 4 else None
    lengths = None if lengths is None else op.Cast(lengths, to=ir.DataType.INT32)
    operands = x, stacked(0), stacked(1), bias, lengths, *states
    options = {"hidden_size": hidden, "direction": ("forward", "bidirectional")[directions - 1]}
    if cell == "lstm":
        results = op.LSTM(*operands, **options)
    elif cell == "gru":
        results = op.GRU(*operands, linear_before_reset=1, **options)
    else:
        activation = cell.removeprefix("rnn_").title()
        results = op.RNN(*operands, activations=[activation] * directions, **options)
    y, *lasts = results
    return [op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, directions * hidden]), *lasts]


TRANSLATIONS: dict[Any, Callable[..., Any]] = {RECURRENT_LAYER: _translate}
