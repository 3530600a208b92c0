"""Read MatMulInteger and onnxruntime's fused forms of it, for the `Linear` kernels."""

import functools

import numpy as np
import onnx.parser
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    operand,
)
from qonnx_core.graph.traits import MICROSOFT
from qonnx_runtime._backends.cpu.product import Product
from qonnx_runtime._backends.cpu.row_quantizer import RowQuantizer, step_on_rows
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.rewrites.matching import as_floats, made_by, matches, next_step
from qonnx_runtime._backends.rewrites.missed import decline
from qonnx_runtime._stock import run_once

# The places of the weights, their zero point, and the input's.
_PLACES = {
    "MatMulInteger": (1, 3, 2),
    "MatMulIntegerToFloat": (1, 5, 4),
    "QLinearMatMul": (3, 5, 2),
    "QGemm": (3, 5, 2),
}
_FIRST_WITH_DYNAMIC_Q = 11
_PROBE = f"""<ir_version: 10, opset_import: ["" : 21, "{MICROSOFT}" : 1]>
probe (uint8[256, 1] x) => (float[256, 5] y) <
    int8[1, 5] w = {{3, -7, 11, 13, -17}}, float a = {{0.3}}, float b = {{0.7}},
    float[5] bias = {{0.1, 0.1, 0.1, 0.1, 0.1}}
> {{ y = {MICROSOFT}.MatMulIntegerToFloat (x, w, a, b, "", "", bias) }}"""


def split_dynamic_products(graph: ir.Graph) -> None:
    """DynamicQuantizeMatMul is DynamicQuantizeLinear and MatMulIntegerToFloat."""
    if graph.opset_imports.get("", 0) < _FIRST_WITH_DYNAMIC_Q:
        return
    for node in graph:
        if not matches(node, "DynamicQuantizeMatMul"):
            continue
        x, weights, w_scale, w_zero, bias = (operand(node, place) for place in range(5))
        if (array := constant(weights)) is None or array.ndim != 2:
            continue
        name = f"{node.name or node.outputs[0].name}.quantize"
        quantize = ir.node("DynamicQuantizeLinear", [x], num_outputs=3, name=name)
        graph.insert_before(node, quantize)
        for index, value in enumerate(quantize.outputs):
            value.name = f"{name}_{index}"
        codes, scale, zero = quantize.outputs
        node.op_type = "MatMulIntegerToFloat"
        node.resize_inputs(7)
        for place, given in enumerate((codes, weights, scale, w_scale, zero, w_zero, bias)):
            node.replace_input_with(place, given)


def read_integer_product(node: ir.Node) -> Product | None:
    """Only uint8 codes with one zero point, times a constant matrix."""
    if not matches(node, *_PLACES):
        return None
    x, (stored, w_zero, x_zero) = first_input(node), _PLACES[node.op_type]
    weights, zero = constant(node.inputs[stored]), operand(node, x_zero)
    if weights is None or weights.ndim != 2 or not weights.size:
        return decline(node, "its second operand is no constant matrix")
    is_unsigned = made_by(x, "DynamicQuantizeLinear") or x.dtype == ir.DataType.UINT8
    if not is_unsigned or not _is_single(zero):
        return decline(node, "its input is not uint8 with one zero point")
    weights = weights.T if node.attributes.get_int("transB") else weights
    width = weights.shape[1]
    if (zeros := _per_channel(operand(node, w_zero), width, np.int32(0))) is None:
        return decline(node, "its weights have no constant zero point for each channel")
    zeros = zeros.astype(np.int32)
    if weights.dtype == np.uint8:
        weights, zeros = (weights ^ np.uint8(128)).view(np.int8), zeros - 128
    ones, offset = np.ones(width, np.float32), np.zeros(width, np.int32)
    parameters = {"scale": ones, "w_zero": zeros, "offset": offset}
    operands = zero or _shared(node, np.uint8(0)), _shared(node, np.float32(1))
    product = Product(node, "Linear", x, weights, parameters, operands, {}, node.outputs[0])
    read = {"MatMulInteger": _read_sums, "MatMulIntegerToFloat": _read_scales}
    if read.get(node.op_type, _read_requantization)(product):
        return product
    return decline(node, "its scales or its bias are no constants, or its result is int8")


def _read_sums(product: Product) -> bool:
    if (floats := as_floats(product.result)) is None:
        product.kernel = "LinearToSums"
        return True
    after = next_step(floats)
    product.result = floats
    if after and (scale := step_on_rows(floats, after, "Mul", product.width)) is not None:
        product.parameters["scale"], product.result = scale, after.outputs[0]
    return True


def _read_scales(product: Product) -> bool:
    x_scale, w_scale = product.node.inputs[2:4]
    # onnxruntime's fusion cannot tell the two apart.
    if not _is_single(x_scale) or constant(w_scale) is None:
        x_scale, w_scale = w_scale, x_scale
    scale = _per_channel(w_scale, product.width)
    if x_scale is None or not _is_single(x_scale) or scale is None or scale.dtype != np.float32:
        return False
    product.parameters["scale"], product.operands = scale, (product.operands[0], x_scale)
    if (bias := operand(product.node, 6)) is None:
        return True
    product.bias = _per_channel(bias, product.width)
    return product.bias is not None and _rounds_before_the_bias()


def _read_requantization(product: Product) -> bool:
    node, width = product.node, product.width
    bias, y_scale, y_zero = (
        (operand(node, place) for place in (6, 7, 8))
        if node.op_type == "QGemm"
        else (None, *node.inputs[6:8])
    )
    x_scale, w_scale = _per_channel(node.inputs[1], 1), _per_channel(node.inputs[4], width)
    offset, step = _per_channel(bias, width, np.int32(0)), _per_channel(y_scale, 1, np.float32(1))
    if x_scale is None or w_scale is None or offset is None or step is None:
        return False
    with np.errstate(all="ignore"):
        scale = np.float32(node.attributes.get_float("alpha", 1.0)) * x_scale * w_scale / step
    if not np.isfinite(scale).all():
        return False
    product.parameters |= {"scale": scale, "offset": offset}
    if y_scale is None and y_zero is None:
        return True
    if y_scale is None or (zero := _per_channel(y_zero, 1)) is None or zero.dtype != np.uint8:
        return False
    product.kernel = "LinearToCodes"
    product.quantizer = RowQuantizer(np.ones(width, np.float32), zero=zero.item())
    return True


def _per_channel(
    value: ir.Value | None, width: int, default: np.generic | None = None
) -> np.ndarray | None:
    array = np.asarray(default) if value is None and default is not None else constant(value)
    if array is None or array.shape not in ((), (1,), (width,)):
        return None
    return np.broadcast_to(array, width)


def _is_single(value: ir.Value | None) -> bool:
    if value is None or (made_by(value, "DynamicQuantizeLinear") and value.index()):
        return True
    return sizes_of(value) in ((), (1,))


def _shared(node: ir.Node, number: np.generic) -> ir.Value:
    """One constant for the whole graph, so that products with the same operands are seen so."""
    assert node.graph is not None
    key = f"qonnx_{number.dtype}_{number}"
    if key not in node.graph.meta:
        node.graph.meta[key] = Builder(node, key).constant("shared", number)
    value: ir.Value = node.graph.meta[key]
    return value


@functools.cache
def _rounds_before_the_bias() -> bool:
    """Whether this build of onnxruntime scales and adds without a fused multiply-add."""
    x, f32 = np.arange(256, dtype=np.uint8)[:, None], np.float32
    expected = x * np.array([3, -7, 11, 13, -17], f32) * (f32(0.3) * f32(0.7)) + f32(0.1)
    probe = ir.from_proto(onnx.parser.parse_model(_PROBE))
    return np.array_equal(run_once(probe, {"x": x}, intra_op_num_threads=1)["y"], expected)
