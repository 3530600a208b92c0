"""The operator that stands for one float recurrent layer in a captured graph."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

CELL_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@torch.library.custom_op("qonnx_toolchain::recurrent_layer", mutates_args=())
def recurrent_layer(
    x: Tensor, states: list[Tensor], weights: list[Tensor], lengths: Tensor | None, cell: str
) -> list[Tensor]:
    """The outputs and the last states, with time first. Each state has a row for each direction."""
    kernel, directions = getattr(torch, cell), len(states[0])
    first = states if cell == "lstm" else states[0]
    options = weights, len(weights) > 2 * directions, 1, 0.0, False, directions == 2
    if lengths is None:
        return list(kernel(x, first, *options, False))
    data, batch_sizes, *_ = pack_padded_sequence(x, lengths)
    data, *last = kernel(data, batch_sizes, first, *options)
    return [pad_packed_sequence(PackedSequence(data, batch_sizes), total_length=len(x))[0], *last]


@recurrent_layer.register_fake
def _(x: Tensor, states: list[Tensor], *_: object) -> list[Tensor]:
    (length, batch, _width), (directions, _batch, hidden) = x.shape, states[0].shape
    lasts = [x.new_empty(directions, batch, hidden) for _ in states]
    return [x.new_empty(length, batch, directions * hidden), *lasts]


RECURRENT_LAYER = torch.ops.qonnx_toolchain.recurrent_layer.default
