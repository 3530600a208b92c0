"""For each `quantized::` operator with a quantized result, that result in float, unrounded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qonnx_torch._export.frontends.arithmetic import along
from qonnx_torch._export.frontends.converted import packed
from qonnx_torch._support.torch_internals import outside_the_trace

FloatReference = Callable[..., Any]

CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


def _on_first(count: int, function: FloatReference) -> FloatReference:
    """The other arguments give the result's scale and zero point."""
    return lambda *args, **_: function(*args[:count])


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float, *_: Any
) -> Tensor:
    return F.batch_norm(x, mean, var, weight, bias, eps=eps)


def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor, bias: Tensor, eps: float, *_: Any, **__: Any
) -> Tensor:
    return F.layer_norm(x, shape, weight, bias, eps)


def _cat(tensors: list[Tensor], dim: int = 0, *_: Any, **__: Any) -> Tensor:
    return torch.cat(tensors, dim)


def prelu_gain(weight: Tensor) -> float:
    """What PyTorch's kernel multiplies positive values by: 1, as the weight's format holds it."""
    with outside_the_trace():
        one = torch.quantize_per_tensor(torch.ones(1, len(weight)), 1.0, 0, torch.quint8)
        if torch.ops.quantized.prelu(one, weight, 2.0**-7, 0).dequantize()[0, 0] == 1:
            return 1.0
        rounded = torch.quantize_per_tensor(
            torch.ones(1), weight.q_scale(), weight.q_zero_point(), weight.dtype
        )
        return rounded.dequantize().item()


def _prelu(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    slopes = along(weight.dequantize(), min(1, x.ndim - 1), x.ndim)
    return torch.where(x > 0, x * prelu_gain(weight), x * slopes)


def _elu(x: Tensor, scale: float, zero_point: int, *factors: float, **named: float) -> Tensor:
    return torch.ops.aten.elu(x, *factors, **named)


_REFERENCES: dict[str, FloatReference] = {
    **{name: partial(packed.convolve, name) for name in CONVOLUTIONS},
    "conv2d_add": lambda x, other, weights, *_: packed.convolve("conv2d", x, weights) + other,
    "linear": packed.linear,
    "linear_leaky_relu": lambda *args: F.leaky_relu(packed.linear(*args), args[4]),
    "linear_tanh": lambda *args: packed.linear(*args).tanh(),
    **dict.fromkeys(("add", "add_scalar"), _on_first(2, lambda a, b: a + b)),
    **dict.fromkeys(("mul", "mul_scalar"), _on_first(2, lambda a, b: a * b)),
    "matmul": _on_first(2, torch.matmul),
    "cat": _cat,
    **{f"batch_norm{rank}": _batch_norm for rank in ("", "1d", "2d", "3d")},
    "layer_norm": _layer_norm,
    "group_norm": _on_first(5, F.group_norm),
    "instance_norm": lambda x, w, b, eps, *_: F.instance_norm(x, weight=w, bias=b, eps=eps),
    "elu": _elu,
    "celu": lambda x, scale, zero_point, alpha=1.0: F.celu(x, alpha),
    "hardswish": _on_first(1, F.hardswish),
    "leaky_relu": _on_first(3, F.leaky_relu),
    "prelu": _prelu,
    "relu6": F.relu6,
    "sigmoid": _on_first(1, torch.sigmoid),
    "softmax": _on_first(2, torch.softmax),
    "clamp": torch.clamp,
    "threshold": F.threshold,
    "max_pool1d": torch.max_pool1d,
    "max_pool2d": torch.max_pool2d,
}


def reference_in(table: dict[str, FloatReference], name: str) -> FloatReference | None:
    """Also for an operator of the table that has a ReLU fused in."""
    if name in table:
        return table[name]
    if (plain := table.get(name.replace("_relu", ""))) is None:
        return None
    return lambda *args, **kwargs: plain(*args, **kwargs).relu()


def static_reference(name: str) -> FloatReference | None:
    return reference_in(_REFERENCES, name.removeprefix("quantized::"))
