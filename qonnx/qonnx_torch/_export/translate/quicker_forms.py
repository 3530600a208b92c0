"""Operators that PyTorch's exporter writes in a form that runtimes take long over."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18

op: Any = opset18
aten = torch.ops.aten
_TO_THE_END = 2**63 - 1


def _group_norm(
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    """onnxruntime runs ONNX's own GroupNormalization as thirty nodes."""
    ones, zeros = (
        op.Constant(value=ir.tensor(np.full(groups, n, x.dtype.numpy()))) for n in (1, 0)
    )
    merged = op.Reshape(x, op.Constant(value_ints=[0, groups, -1]))
    y = op.Reshape(op.InstanceNormalization(merged, ones, zeros, epsilon=eps), op.Shape(x))
    along_channels = op.Constant(value_ints=[-1, *[1] * (len(x.shape) - 2)])
    if weight is not None:
        y = op.Mul(y, op.Reshape(weight, along_channels))
    return y if bias is None else op.Add(y, op.Reshape(bias, along_channels))


def _select_scatter(x: Any, source: Any, dim: int, index: Any) -> Any:
    """`x[index] = source`. A ScatterElements would have an index for each value."""
    axis, size = op.Constant(value_ints=[dim]), x.shape[dim]
    zero, one, end = (op.Constant(value_ints=[n]) for n in (0, 1, _TO_THE_END))
    place = op.Mod(op.Reshape(index, one), op.Gather(op.Shape(x), axis))
    parts = [op.Unsqueeze(op.CastLike(source, x), axis)]
    # Not every runtime takes an empty slice.
    known = index % size if isinstance(index, int) and isinstance(size, int) else index
    if not isinstance(known, int) or known != 0:
        parts.insert(0, op.Slice(x, zero, place, axis))
    if not isinstance(known, int) or (known != -1 and known + 1 != size):
        parts.append(op.Slice(x, op.Add(place, one), end, axis))
    return op.Concat(*parts, axis=dim) if parts[1:] else parts[0]


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.group_norm.default: _group_norm,
    aten.select_scatter.default: _select_scatter,
}
