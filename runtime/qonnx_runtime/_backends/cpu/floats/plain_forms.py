"""Bring what other tools write, or onnxruntime makes of it, to the forms that our fusions read.

All of these can change a last bit, and so are for `same_bits=False` alone.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, operand, replace
from qonnx_core.graph.fused_layers import split_fused_layer
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.rows.layouts import around_rows
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.layers.codes import INT8, UINT8, Codes
from qonnx_runtime._backends.matching.forms import maker, matches
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion, in_order
from qonnx_runtime._backends.matching.reasons import fixed, present, require
from qonnx_runtime._backends.matching.substitute import name_of, substitute

_FLOAT = ir.DataType.FLOAT
_ONE = np.float32(1)
_FIRST_WITH_CLIP_INPUTS, _FIRST_WITH_ONE_AXIS = 11, 13


class Steps:
    """Adds pointwise nodes in front of `anchor`, whose results have the shape of `like`."""

    def __init__(self, anchor: ir.Node, like: ir.Value) -> None:
        self._builder, self._shape = Builder(anchor, name_of(anchor)), like.shape

    def __call__(self, op_type: str, *operands: object, **attributes: object) -> ir.Value:
        y = self._builder.op(op_type, *operands, **attributes)  # type: ignore[arg-type]
        y.type, y.shape = ir.TensorType(_FLOAT), self._shape
        return y


def _along(numbers: np.ndarray, axis: int | None, x: ir.Value) -> np.ndarray:
    """As float32, in the shape that broadcasts them along that axis of `x`."""
    sizes = present(sizes_of(x), "its input's rank is not known")
    require(numbers.shape == sizes[axis:][:1], "it has no value for each channel")
    return numbers.astype(np.float32).reshape(-1, *[1] * (len(sizes[axis:]) - 1))


@fusion(Op("FusedConv FusedGemm", Op("DequantizeLinear"), Op("DequantizeLinear")))
def _fused_layers(found: Match, backend: Backend) -> None:
    require(backend.opset >= _FIRST_WITH_CLIP_INPUTS, "the file's opset is too old")
    fused = found.node
    present(split_fused_layer(fused), "we do not know its activation").name = fused.name


@fusion(Op("QLinearSoftmax"))
def softmaxes(found: Match, backend: Backend) -> None:
    """onnxruntime's kernel for codes takes several times as long as that for floats."""
    require(not backend.same_bits, "we have no kernel for QLinearSoftmax")
    (codes, *grids), step = found.node.inputs, Steps(found.node, found.result)
    opset = min(found.node.attributes.get_int("opset", 0), backend.opset)
    require(opset >= _FIRST_WITH_ONE_AXIS, "its opset is too old")
    require(grids[3:] and grids[3], "its result has no zero point")
    real = step("DequantizeLinear", codes, *grids[:2])
    real = step("Softmax", real, axis=found.node.attributes.get_int("axis"))
    replace(found.result, step("QuantizeLinear", real, *grids[2:]))


@fusion(Op("Mul", "x", Op("onnx.HardSigmoid", "x", name="gate")), "HardSwish")
def _hard_swishes(found: Match, _: Backend) -> None:
    gate = maker(found["gate"])
    line = gate.attributes.get_float("alpha", 0.2), gate.attributes.get_float("beta", 0.5)
    require(found["x"].dtype == _FLOAT and np.allclose(line, (1 / 6, 0.5), 1e-6), "it is no swish")
    substitute(found.result, "HardSwish", [found["x"]])


@fusion(Op("QuantizeLinear"), explains=False)
def _signed_codes(found: Match, _: Backend) -> None:
    """int8 codes that only DQ nodes read become the uint8 ones that are 128 higher."""
    require(found.result.dtype == INT8, "its codes are not int8")
    pending, moved, ends = [found.result], [], [found.node]
    while pending:
        moved.append(codes := pending.pop())
        require(not codes.is_graph_output(), "its codes are an output")
        for node, place in codes.uses():
            is_end = matches(node, "DequantizeLinear")
            require(place == 0 and (is_end or has_trait(node, Trait.REARRANGES)), "it is int8")
            ends += [node] * is_end
            pending += () if is_end else node.outputs
    zeros = [fixed(operand(node, 2), "zero point") for node in ends]
    for node, zero in zip(ends, zeros, strict=True):
        unsigned = np.asarray(zero.astype(np.int16) + 128, np.uint8)
        node.replace_input_with(2, Builder(node, name_of(node)).constant("zero", unsigned))
    found.node.attributes.pop("output_dtype", None)
    for codes in moved:
        codes.type = ir.TensorType(UINT8)


def _channel_grid(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    codes = Codes.of(node)
    scale = fixed(codes.scale, "scale")
    require(codes.dtype == UINT8 and scale.size > 1, "it has no range for each channel")
    require(constant(first_input(node)) is None, "its input is a constant")
    zero = codes.zeros(scale.size)
    return _along(scale, codes.axis, codes.value), _along(zero, codes.axis, codes.value)


@fusion(Op("QuantizeLinear", "x"), explains=False)
def _channel_quantizers(found: Match, _: Backend) -> None:
    (scale, zero), step = _channel_grid(found.node), Steps(found.node, found.result)
    steps, shared = step("Div", found["x"], scale), zero.min()
    if (zero != shared).any():
        steps = step("Add", steps, zero - shared)
    replace(found.result, step("QuantizeLinear", steps, _ONE, np.uint8(shared)))


@fusion(Op("DequantizeLinear", "x"), explains=False)
def _channel_dequantizers(found: Match, _: Backend) -> None:
    (scale, zero), step = _channel_grid(found.node), Steps(found.node, found.result)
    steps = step("DequantizeLinear", found["x"], _ONE, np.uint8(shared := zero.min()))
    if (zero != shared).any():
        steps = step("Sub", steps, zero - shared)
    replace(found.result, step("Mul", steps, scale))


def _line_of(found: Match) -> tuple[np.ndarray, np.ndarray]:
    gain, bias, mean, variance = (found.array(name).astype(float) for name in _STATISTICS)
    require(found["x"].dtype == _FLOAT and len(found.node.outputs) == 1, "it is not in float32")
    with np.errstate(all="ignore"):
        slope = gain / np.sqrt(variance + found.node.attributes.get_float("epsilon", 1e-5))
    return _along(slope, 1, found["x"]), _along(bias - mean * slope, 1, found["x"])


_STATISTICS = "gain", "bias", "mean", "variance"
_BATCH_NORM = Op("BatchNormalization", "x", *map(Const, _STATISTICS))


@fusion(_BATCH_NORM)
def _batch_norms_of_rows(found: Match, _: Backend) -> None:
    """Tokens are flattened for it, and then get their axes back."""
    x, y, (slope, offset) = found["x"], found.result, _line_of(found)
    require(slope.ndim == 1, "it is not over rows")
    x, y = around_rows(x, y)
    step = Steps(found.node, x)
    replace(y, step("Add", step("Mul", x, slope), offset))


@fusion(_BATCH_NORM)
def _batch_norms(found: Match, _: Backend) -> None:
    (slope, offset), step = _line_of(found), Steps(found.node, found.result)
    replace(found.result, step("Add", step("Mul", found["x"], slope), offset))


before_layers = in_order(
    _fused_layers,
    _hard_swishes,
    _signed_codes,
    _channel_quantizers,
    _batch_norms_of_rows,
)
# Depthwise layers take the first as they are, and GatherChannels takes the second between codes.
after_layers = in_order(_channel_dequantizers, _batch_norms)
