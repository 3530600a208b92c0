"""Float LSTM, GRU and RNN layers at any length, and packed sequences.

PyTorch traces a recurrent layer step by step, which fixes the length.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from qonnx_torch._export.frontends import packing
from qonnx_torch._export.frontends.base import Frontend
from qonnx_torch._layers.recurrent import CELL_NAMES, recurrent_layer
from qonnx_torch._support.torch_internals import is_traced


class Recurrent(Frontend):
    def prepare(self) -> None:
        """These two methods ask for a packed batch's size as a Python number."""
        for module in self.context.model.modules():
            methods = vars(module)
            if hasattr(module, "check_forward_args"):
                methods["check_forward_args"] = partial(_check_eagerly, module.check_forward_args)
            if hasattr(module, "forward_packed") and hasattr(module, "forward_impl"):
                methods["forward_packed"] = partial(_forward_packed, module)

    def decompositions(self) -> Mapping[str, Callable[..., Any]]:
        return {
            "_pack_padded_sequence": packing.pack,
            "_pad_packed_sequence": packing.pad,
            **{cell: partial(_layers, cell) for cell in CELL_NAMES},
        }


def _check_eagerly(check: Any, input: Tensor, hidden: Any, batch_sizes: Tensor | None) -> None:
    if not is_traced(batch_sizes):
        check(input, hidden, batch_sizes)


def _forward_packed(module: Any, input: PackedSequence, hx: Any = None) -> Any:
    count = packing.lengths_of(input.batch_sizes).shape[0]
    data, hidden = module.forward_impl(
        input.data, hx, input.batch_sizes, count, input.sorted_indices
    )
    return PackedSequence(data, *input[1:]), module.permute_hidden(hidden, input.unsorted_indices)


def _layers(cell: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """As `torch.lstm` and its like, in either of their forms."""
    lengths = batch_first = None
    if packing.is_packed_call(args):
        batch_sizes, hidden, weights, has_bias, depth, _, _, is_bidirectional = args
        x, lengths = packing.pad(x, batch_sizes, whole=True)
    else:
        hidden, weights, has_bias, depth, _, _, is_bidirectional, batch_first = args
        x = x.transpose(0, 1) if batch_first else x
    states = list(hidden) if cell == "lstm" else [hidden]
    torch._check(states[0].shape[1] == x.shape[1])
    directions, count, lasts = 1 + is_bidirectional, len(weights) // depth, []
    for layer in range(depth):
        first = [state[layer * directions : (layer + 1) * directions] for state in states]
        own = list(weights[layer * count : (layer + 1) * count])
        if count > directions * (2 + 2 * has_bias):
            x, *last = _projected(x, first, own, has_bias, lengths)
        else:
            x, *last = recurrent_layer(x, first, own, lengths, cell)
        lasts.append(last)
    if lengths is not None:
        x = packing.rows_of(x, lengths)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*lasts, strict=True))


def _projected(
    x: Tensor, first: list[Tensor], weights: list[Tensor], has_bias: bool, lengths: Tensor | None
) -> list[Tensor]:
    """An LSTM with `proj_size`, which ONNX lacks, step by step."""
    outputs, lasts, count = [], [], len(weights) // first[0].shape[0]
    for backwards, (h, c) in enumerate(zip(*first, strict=True)):
        for_x, for_h, *biases, projection = weights[backwards * count : (backwards + 1) * count]
        from_x = nn.functional.linear(x, for_x, biases[0] + biases[1] if has_bias else None)
        steps = {}
        for time in range(x.shape[0])[:: -1 if backwards else 1]:
            admit, forget, candidate, emit = (from_x[time] + h @ for_h.T).chunk(4, -1)
            next_c = forget.sigmoid() * c + admit.sigmoid() * candidate.tanh()
            next_h = (emit.sigmoid() * next_c.tanh()) @ projection.T
            if lengths is not None:
                is_active = (lengths > time)[:, None]
                next_h, next_c = next_h.where(is_active, h), next_c.where(is_active, c)
            steps[time] = h, c = next_h, next_c
        outputs.append(torch.stack([steps[time][0] for time in sorted(steps)]))
        lasts.append((h, c))
    return [torch.cat(outputs, -1), *map(torch.stack, zip(*lasts, strict=True))]
