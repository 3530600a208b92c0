"""Standard ONNX operators in torch. Each takes its node, and then its inputs."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

Operator = Callable[..., Any]


def along(numbers: Tensor, axis: int, rank: int) -> Tensor:
    if numbers.numel() == 1:
        return numbers.reshape(())
    return numbers.reshape(-1, *[1] * (rank - 1 - axis % rank))


def saturated(whole: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    return whole.nan_to_num(limits.min).clamp(limits.min, limits.max).to(dtype)


def is_float8(value: ir.Value | None) -> bool:
    """Such a tensor is held as float32."""
    dtype = None if value is None else value.dtype
    return dtype is not None and dtype.is_floating_point() and dtype.bitwidth == 8


def _quantize_to_float8(node: ir.Node, steps: Tensor) -> Tensor:
    zero: Any = node.inputs[2]
    dtype = to_torch_dtype(zero.dtype)
    if node.attributes.get_int("saturate", 1):
        steps = steps.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return steps.to(dtype).float()


def _quantize(node: ir.Node, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    if is_float8(node.inputs[2]):
        return _quantize_to_float8(node, x / scale)
    axis = node.attributes.get_int("axis", 1)
    steps = (x / along(scale, axis, x.ndim)).round()
    return saturated(steps + along(zero.float(), axis, x.ndim), zero.dtype)


def _dequantize(node: ir.Node, codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size")
    scale, zero = (
        t.repeat_interleave(block, axis).narrow(axis, 0, codes.shape[axis])
        if block
        else along(t, axis, codes.ndim)
        for t in (scale, zero.float())
    )
    return (codes.float() - zero) * scale


def _padded(node: ir.Node, x: Tensor) -> Tensor:
    pads, count = node.attributes.get_ints("pads", ()), x.ndim - 2
    pairs = [pads[axis + side] for axis in reversed(range(count)) for side in (0, count) if pads]
    return F.pad(x, pairs) if any(pairs) else x


def _conv(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    get, groups = node.attributes.get_ints, node.attributes.get_int("group", 1)
    dtype = x.dtype
    # float32 is much faster, and holds every partial sum of such integers.
    if dtype == torch.float64 and x.is_cpu and 255 * weight.abs().flatten(1).sum(1).max() < 2**24:
        x, weight = x.float(), weight.float()
    conv = getattr(F, f"conv{x.ndim - 2}d")
    with torch.backends.nnpack.flags(enabled=False):  # its Winograd form is not exact
        y = conv(
            _padded(node, x), weight, bias, get("strides", [1]), 0, get("dilations", [1]), groups
        )
    return y.to(dtype)


def _gemm(node: ir.Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    get = node.attributes
    y = (a.T if get.get_int("transA") else a) @ (b.T if get.get_int("transB") else b)
    return y * get.get_float("alpha", 1.0) + (0 if c is None else c * get.get_float("beta", 1.0))


def _in_integers(function: Operator) -> Operator:
    def run(node: ir.Node, x: Tensor, weight: Tensor, *zeros: Tensor) -> Tensor:
        return function(node, x.double() - zeros[0], weight.double() - zeros[1]).int()

    return run


def _max_pool(node: ir.Node, x: Tensor) -> Tensor:
    get, pool = node.attributes.get_ints, getattr(F, f"max_pool{x.ndim - 2}d")
    pads, ceil = get("pads", [0, 0]), bool(node.attributes.get_int("ceil_mode"))
    return pool(
        x,
        get("kernel_shape"),
        get("strides", [1]),
        pads[: len(pads) // 2],
        get("dilations", [1]),
        ceil,
    )


def _reshape(node: ir.Node, x: Tensor, shape: Tensor) -> Tensor:
    keeps = not node.attributes.get_int("allowzero")
    return x.reshape([x.shape[i] if n == 0 and keeps else n for i, n in enumerate(shape.tolist())])


def _clip(
    node: ir.Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    return x if low is None and high is None else x.clamp(low, high)


def _divide(node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _plain(function: Operator) -> Operator:
    return lambda node, *inputs: function(*inputs)


def _matmul(node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


_SAME_NAME = "Abs Add Ceil Floor Mul Neg Relu Round Sub Sigmoid Tanh Erf Exp Sqrt Where"

OPERATORS: dict[str, Operator] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "ConvInteger": _in_integers(_conv),
    "MatMulInteger": _in_integers(_matmul),
    "MaxPool": _max_pool,
    "GlobalAveragePool": lambda node, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "Clip": _clip,
    "Div": _divide,
    "Cast": lambda node, x: x.to(to_torch_dtype(ir.DataType(node.attributes["to"].as_int()))),
    "Concat": lambda node, *parts: torch.cat(parts, node.attributes["axis"].as_int()),
    "Identity": lambda node, x: x,
    "LeakyRelu": lambda node, x: F.leaky_relu(x, node.attributes.get_float("alpha", 0.01)),
    "Reshape": _reshape,
    "Softmax": lambda node, x: x.softmax(node.attributes.get_int("axis", -1)),
    "Transpose": lambda node, x: x.permute(
        node.attributes.get_ints("perm") or [*range(x.ndim)][::-1]
    ),
}

# Their float results are the same wherever they are computed.
EXACT = {
    *("QuantizeLinear", "DequantizeLinear", "ConvInteger", "MatMulInteger"),
    *("Abs", "Add", "Ceil", "Clip", "Div", "Floor", "LeakyRelu", "Max", "Min", "Mul", "Neg"),
    *("BitShift", "BitwiseAnd"),
    *("Relu", "Round", "Sign", "Sub", "Cast", "MaxPool", "ReduceMax", "ReduceMin", "Where"),
    *("Concat", "Constant", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad"),
    *("Reshape", "Shape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
