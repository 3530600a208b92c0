"""Give integer matrix products to the `Linear` kernels."""

import functools

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, operand
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.rows.product import Product, product_fusion
from qonnx_runtime._backends.cpu.rows.row_quantizer import RowQuantizer
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.layers.codes import UINT8
from qonnx_runtime._backends.layers.dense import Layer, read_layer
from qonnx_runtime._backends.layers.operators import forms_of
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.probe import keeps_bits
from qonnx_runtime._backends.matching.reasons import OUTRUN, require

_FIRST_WITH_DYNAMIC_Q = 11
_PROBE = """probe (uint8[256, 1] x) => (float[256, 5] y) <
    int8[1, 5] w = {3, -7, 11, 13, -17}, float a = {0.3}, float b = {0.7},
    float[5] bias = {0.1, 0.1, 0.1, 0.1, 0.1}
> { y = com.microsoft.MatMulIntegerToFloat (x, w, a, b, "", "", bias) }"""


@fusion(Op("DynamicQuantizeMatMul", "x", Const("weights")), "Linear")
def split_dynamic_products(found: Match, backend: Backend) -> None:
    """DynamicQuantizeMatMul is DynamicQuantizeLinear and MatMulIntegerToFloat."""
    node, name = found.node, f"{found.node.name or found.result.name}.quantize"
    require(
        backend.opset >= _FIRST_WITH_DYNAMIC_Q,
        "the file's opset is older than DynamicQuantizeLinear",
    )
    require(found.array("weights").ndim == 2, "its weights are no matrix")
    x, weights, w_scale, w_zero, bias = (operand(node, place) for place in range(5))
    node.prepend(quantize := ir.node("DynamicQuantizeLinear", [x], num_outputs=3, name=name))
    codes, scale, zero = quantize.outputs
    for index, value in enumerate(quantize.outputs):
        value.name, value.shape = f"{name}_{index}", ir.Shape(()) if index else found["x"].shape
        value.type = ir.TensorType(ir.DataType.FLOAT if value is scale else UINT8)
    node.op_type = "MatMulIntegerToFloat"
    node.resize_inputs(7)
    for place, given in enumerate((codes, weights, scale, w_scale, zero, w_zero, bias)):
        node.replace_input_with(place, given)


def read_product_layer(node: ir.Node, backend: Backend) -> Layer:
    layer = read_layer(node, backend)
    require(not (layer.operator.is_fused and "MatMul" in backend.outrun), OUTRUN)
    if layer.bias is not None and backend.same_bits:
        require(_rounds_before_the_bias(), "onnxruntime rounds it otherwise on this CPU")
    return layer.with_float_steps()


def _read(node: ir.Node, backend: Backend) -> Product:
    x = (layer := read_product_layer(node, backend)).x
    require(x.dtype == UINT8 and (not layer.y or layer.y.dtype == UINT8), "its codes are int8")
    require(_is_single(x.zero) and _is_single(x.scale), "its input has several scales")
    product = Product(
        node,
        "LinearToSums" if layer.gives_sums else "LinearToCodes" if layer.y else "Linear",
        x.value,
        layer.weights,
        [layer.scale, layer.w_zero, layer.offset],
        (x.zero or _shared(node, np.uint8(0)), x.scale or _shared(node, np.float32(1))),
        {},
        layer.result,
        layer.bias,
    )
    if layer.y:
        product.quantizer = RowQuantizer(np.ones_like(layer.scale), zero=layer.y.zero)
    return product


def _is_single(value: ir.Value | None) -> bool:
    array = constant(value)
    return value is None or (sizes_of(value) if array is None else array.shape) in ((), (1,))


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
    return keeps_bits(integer_products, _PROBE, [{"x": np.arange(256, dtype=np.uint8)[:, None]}])


integer_products = product_fusion(forms_of("MatMul"), "Linear", _read)
