"""Layers in float, from the packed weights that converted modules hold."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qonnx_torch._support.torch_internals import outside_the_trace


def unpack_linear(packed: Any) -> tuple[Tensor, Tensor | None]:
    with outside_the_trace():
        weight, bias = torch.ops.quantized.linear_unpack(packed)
    # Inside the trace, so that capture learns the grid.
    return weight.dequantize(), bias


def linear(x: Tensor, packed: Any, *_: Any, **__: Any) -> Tensor:
    return F.linear(x, *unpack_linear(packed))


def convolve(name: str, x: Tensor, packed: Any, *_: Any, **__: Any) -> Tensor:
    """`name` is that of the function in `torch.nn.functional`."""
    sizes = ["stride", "padding", "dilation", *["output_padding"] * ("transpose" in name)]
    with outside_the_trace():
        weight, bias = getattr(torch.ops.quantized, f"{name}_unpack")(packed)
        # One-dimensional layers are packed with two.
        options = {size: getattr(packed, size)()[2 - weight.ndim :] for size in sizes}
        groups = packed.groups()
    return getattr(F, name)(x, weight.dequantize(), bias, groups=groups, **options)


def embedding(packed: Any, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    with outside_the_trace():
        table = torch.ops.quantized.embedding_bag_unpack(packed)
        if table.dtype == torch.quint4x2:
            table = _with_half_parameters(table)
    return F.embedding(indices, table.dequantize())


def _with_half_parameters(table: Tensor) -> Tensor:
    """The 4-bit kernels read each row's scale and offset as float16."""
    scale, zero = table.q_per_channel_scales()[:, None], table.q_per_channel_zero_points()[:, None]
    codes = (table.dequantize() / scale + zero).round()
    scale, offset = scale.half().float().clamp(min=2.0**-40), (-zero * scale).half().float()
    zero = (-offset / scale).flatten()
    return torch.quantize_per_channel(
        codes * scale + offset, scale.flatten(), zero, 0, torch.quint8
    )


def embedding_bag(
    packed: Any,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """PyTorch's kernel sums, whatever the mode."""
    factors = per_sample_weights
    if pruned_weights and compressed_indices_mapping is not None:
        indices = compressed_indices_mapping[indices]
        factors = (indices >= 0) * (1.0 if factors is None else factors)
        indices = indices.clamp(min=0)
    rows = embedding(packed, indices)
    if factors is not None:
        rows = rows * factors.unsqueeze(-1)
    if offsets is None:
        return rows.sum(1)
    # Each offset starts a bag. Bag 0 gets the rows before the first.
    ones = torch.ones_like(offsets, dtype=torch.int64)
    starts = ones.new_zeros(rows.shape[0] + 1).scatter_add(0, offsets.long(), ones)
    bags = starts.cumsum(0)[:-1, None].expand_as(rows)
    sums = rows.new_zeros(offsets.shape[0] + 1, rows.shape[1]).scatter_add(0, bags, rows)
    return sums[1:-1] if include_last_offset else sums[1:]
