"""A convolution or a matrix product with constant weights."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.codes import INT8, UINT8, UINT16, CodeGrid, Codes
from qonnx_runtime._backends.layers.operators import Operator, read_operator
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.forms import made_by
from qonnx_runtime._backends.matching.reasons import fixed, require

# A share of a step of the result.
_UNSEEN = 1 / 256


@dataclass(frozen=True)
class Layer:
    """float(sum((x - x.zero) * (weights - w_zero)) + offset) * scale

    That is multiplied by `x.scale` if there is one, which the model computes as it runs. It is then
    rounded to the codes of `y`, whose scale is part of `scale`, or else gets the `bias`.
    """

    operator: Operator
    x: Codes
    # int8. Those of a product are [depth, channels].
    weights: np.ndarray
    # These have a value for each output channel.
    w_zero: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    result: ir.Value
    y: CodeGrid | None = None
    bias: np.ndarray | None = None
    # Whether the result is the int32 sums themselves.
    gives_sums: bool = False

    @property
    def node(self) -> ir.Node:
        return self.operator.node

    @property
    def float_bias(self) -> np.ndarray:
        # Adding -0 changes no number, not even -0.
        return np.full_like(self.scale, -0.0) if self.bias is None else self.bias

    def zero_points(self, backend: Backend) -> dict[str, int]:
        """As attributes, for a kernel that takes one constant zero point on each side."""
        x = Codes(self.x.value, None, self.x.zero).grid(UINT8, INT8, UINT16)
        require(backend.takes_signed_codes or x.dtype != INT8, "onnxruntime suits int8 better here")
        zero = int(self.w_zero[0])
        require((self.w_zero == zero).all(), "its weights have a zero point for each channel")
        if zero and not backend.takes_wide_weights:
            fit = zero - 128 <= int(self.weights.min()) and int(self.weights.max()) <= zero + 127
            require(fit, "its weights pass int8 without their zero point")
        words = {"takes_words": 1} if x.dtype == UINT16 else {}
        y_zero = {"y_zero": self.y.unsigned_zero} if self.y else {}
        return {"x_zero": x.unsigned_zero, "w_zero": zero} | words | y_zero

    def following_steps(self) -> Chain:
        later_axes = self.weights.ndim - 2
        return Chain(self.result, len(self.scale), later_axes, later_axes + 2 if later_axes else 1)

    def with_float_steps(self) -> "Layer":
        """sums -> Cast -> [Mul] -> [Add], or floats -> [Add]"""
        layer, chain = self, self.following_steps()
        if self.gives_sums and chain.take_floats():
            factors = chain.take_numbers("Mul")
            scale = self.scale if factors is None else factors
            layer = dataclasses.replace(self, scale=scale, gives_sums=False)
        if layer.gives_sums or layer.y or layer.bias is not None:
            return layer
        bias = chain.take_numbers("Add")
        return dataclasses.replace(layer, bias=bias, result=chain.value)


def read_layer(node: ir.Node, backend: Backend) -> Layer:
    operator = read_operator(node, backend)
    x, w = operator.operands
    weights, is_product = fixed(w.value, "weights"), operator.kind == "MatMul"
    require(weights.dtype in (np.int8, np.uint8) and weights.size, "its weights are not 8-bit")
    require(weights.ndim == 2 or not is_product, "its weights are no matrix")
    require(x.dtype in (UINT8, INT8), "its input is not 8-bit")
    axis = int(is_product and not node.attributes.get_int("transB"))
    channels = weights.shape[axis]
    if node.op_type == "MatMulIntegerToFloat" and _has_swapped_scales(x, w):
        x, w = dataclasses.replace(x, scale=w.scale), dataclasses.replace(w, scale=x.scale)
    is_along_channels = w.axis is None or w.axis % weights.ndim == axis
    scale = np.broadcast_to(w.scales(channels if is_along_channels else 1), channels)
    w_zero = w.zeros(channels)
    if weights.dtype == np.uint8:
        weights, w_zero = (weights ^ np.uint8(128)).view(np.int8), w_zero - 128
    weights = weights.T if is_product and axis == 0 else weights

    offset, bias, y = np.zeros(channels, np.int32), None, None
    with np.errstate(all="ignore"):
        if node.op_type != "MatMulIntegerToFloat":
            scale = np.float32(node.attributes.get_float("alpha", 1.0)) * x.scales() * scale
            x = dataclasses.replace(x, scale=None)
            if operator.is_fused and operator.bias is not None:
                offset = _integer_bias(operator.bias, channels)
            elif operator.bias is not None:
                operator, offset, bias = _with_bias(operator, scale)
        elif operator.bias is not None:
            bias = _for_each_channel(fixed(operator.bias, "bias"), channels)
        if operator.rounded is not None:
            y = operator.rounded.grid(UINT8, INT8)
            scale = scale / y.scale
    require(np.isfinite(scale).all(), "the scale of one of its channels is not finite")
    gives_sums = node.op_type.endswith("Integer")
    return Layer(operator, x, weights, w_zero, offset, scale, operator.result, y, bias, gives_sums)


def _has_swapped_scales(x: Codes, w: Codes) -> bool:
    """onnxruntime's fusion cannot tell the two apart."""
    return (first := constant(x.scale)) is not None and (
        first.size > 1 or constant(w.scale) is None
    )


def _for_each_channel(bias: np.ndarray, channels: int) -> np.ndarray:
    require(bias.shape in ((), (1,), (channels,), (1, channels)), "its bias is not one row")
    return np.broadcast_to(bias.ravel(), channels)


def _integer_bias(value: ir.Value, channels: int) -> np.ndarray:
    bias = fixed(value, "bias")
    require(bias.dtype == np.int32, "its bias is not int32")
    return _for_each_channel(bias, channels)


def real_bias(value: ir.Value | None, channels: int) -> np.ndarray:
    """In float64, whether it is a constant or a DQ of one."""
    if value is None:
        return np.zeros(channels)
    if (source := made_by(value, "DequantizeLinear")) is None:
        return _for_each_channel(fixed(value, "bias"), channels).astype(float)
    stored = Codes.of(source)
    codes = _for_each_channel(fixed(stored.value, "bias"), channels).astype(float)
    return (codes - stored.zeros(channels)) * stored.scales(channels)


def _with_bias(
    operator: Operator, scale: np.ndarray
) -> tuple[Operator, np.ndarray, np.ndarray | None]:
    """For a layer that onnxruntime has not fused: the offset of its sums, or else a float bias.

    A bias is rounded to whole sums only where that moves the result by next to nothing. Otherwise
    the layer gives floats, and its Q is left for a later step.
    """
    channels, y = len(scale), operator.rounded
    bias, source = real_bias(operator.bias, channels), made_by(operator.bias, "DequantizeLinear")
    # A convolution with a float result takes its bias in float.
    takes_offset = y is not None or operator.kind == "MatMul"
    if takes_offset and source is not None and first_input(source).dtype == ir.DataType.INT32:
        stored = Codes.of(source)
        is_on_grid = np.allclose(stored.scales(channels), scale, 1e-3, 0)
        if is_on_grid and not stored.zeros(channels).any():
            return operator, _integer_bias(stored.value, channels), None
    if y is not None:
        offset, step = np.rint(bias / scale), y.scales()
        if (abs(offset * scale - bias) <= _UNSEEN * step).all() and (abs(offset) < 2**30).all():
            return operator, offset.astype(np.int32), None
    in_float = dataclasses.replace(operator, rounded=None)
    return in_float, np.zeros(channels, np.int32), bias.astype(np.float32)
