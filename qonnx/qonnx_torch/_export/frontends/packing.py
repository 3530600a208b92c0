"""Pack and pad sequences with operators that can be traced, for lengths that are inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qonnx_core.errors import QonnxError
from qonnx_torch._support.torch_internals import is_traced

# A traced `batch_sizes` remembers the lengths and the padded length under this name.
_ORIGIN = "qonnx_packed_from"


def is_packed_call(args: Sequence[Any]) -> bool:
    """For the arguments of `torch.lstm` after the first, where `batch_sizes` precedes the state."""
    return isinstance(args[0], Tensor) and not args[0].is_floating_point()


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    counts = is_active(x.shape[0], lengths).sum(1)
    batch_sizes = counts[counts.bool()]
    if is_traced(batch_sizes):
        torch._check(batch_sizes.shape[0] <= x.shape[0])
        torch._check(batch_sizes.shape[0] >= 1)
        setattr(batch_sizes, _ORIGIN, (lengths, x.shape[0]))
    return rows_of(x, lengths), batch_sizes


def rows_of(padded: Tensor, lengths: Tensor) -> Tensor:
    """The data of a packed sequence."""
    (places,) = is_active(padded.shape[0], lengths).flatten().nonzero().unbind(1)
    return padded.flatten(0, 1).index_select(0, places)


def pad(
    data: Tensor,
    batch_sizes: Tensor,
    batch_first: bool = False,
    value: float = 0.0,
    length: Any = None,
    *,
    whole: bool = False,
) -> tuple[Tensor, Tensor]:
    """If `whole`, to the length that it was packed from, which does not depend on the data."""
    lengths = lengths_of(batch_sizes)
    if whole:
        length = getattr(batch_sizes, _ORIGIN)[1] if is_traced(batch_sizes) else len(batch_sizes)
    active = is_active(length, lengths)
    rows = (active.flatten().long().cumsum(0) - 1).clamp(min=0)
    padded = data.index_select(0, rows).view(length, lengths.shape[0], *data.shape[1:])
    padded = padded.masked_fill(~active[(..., *[None] * (data.ndim - 1))], value)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def lengths_of(batch_sizes: Tensor) -> Tensor:
    if not is_traced(batch_sizes):
        return is_active(int(batch_sizes[0]), batch_sizes).sum(1)
    if not hasattr(batch_sizes, _ORIGIN):
        raise QonnxError(
            "A PackedSequence cannot be a file's input. Pass the padded tensor and the lengths, "
            "and call pack_padded_sequence inside the model."
        )
    return getattr(batch_sizes, _ORIGIN)[0]


def is_active(length: int, lengths: Tensor) -> Tensor:
    return torch.arange(length)[:, None] < lengths
