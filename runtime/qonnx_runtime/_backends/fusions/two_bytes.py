"""A layer on 16-bit codes. A file multiplies their two bytes apart, and our kernel both at once."""

import dataclasses

import numpy as np
import onnx_ir as ir

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import transposed
from qonnx_runtime._backends.fusions.convolutions import convolution_of
from qonnx_runtime._backends.fusions.products import write_product
from qonnx_runtime._backends.layers.codes import UINT8, UINT16, Codes, grid_of
from qonnx_runtime._backends.layers.dense import Layer, read_layer
from qonnx_runtime._backends.layers.windows import to_last
from qonnx_runtime._backends.matching.forms import maker
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import (
    add_kernel,
    attributes_of,
    name_of,
    substitute,
)

_LAYERS = "ConvInteger MatMulInteger"
_HIGH_BYTES = Op("Cast", Op("Mul", Op("Cast", "words", to=ir.DataType.FLOAT), 1 / 256), to=UINT8)
_HIGH = Op(_LAYERS, _HIGH_BYTES, name="high")
_LOW = Op(_LAYERS, Op("Cast", "words", to=UINT8), name="low")
_REPEAT = Op("QuantizeLinear", Op("DequantizeLinear", "words", name="levels"))


@fusion(Op("Add", Op("Mul", _HIGH, 256), _LOW), "WordBytes")
def two_bytes(found: Match, backend: Backend) -> None:
    high, low = (read_layer(maker(found[name]), backend) for name in ("high", "low"))
    require(found["words"].dtype == UINT16 and _are_one_layer(high, low), "they are two layers")
    zero = ir.val("zero", const_value=ir.tensor(256 * high.x.zeros() + low.x.zeros()))
    words = _before_repeat(found["words"])
    layer = dataclasses.replace(low, x=Codes(words, None, zero), result=found.result)
    layer, node = layer.with_float_steps(), low.node
    require(not layer.gives_sums, "its sums are not cast to float32 right away")
    if node.op_type == "MatMulInteger":
        attributes = layer.zero_points(backend)
        return write_product(dataclasses.replace(layer, x=Codes(_bytes(node, words))), attributes)
    weights, settings = convolution_of(layer, backend)
    require(settings["group"] == 1, "it has groups")
    x = _bytes(node, transposed(node, words, to_last(weights.ndim)))
    inputs = x, weights, layer.scale, layer.float_bias
    substitute(layer.result, "IntegerConvToFloat", inputs, settings, name_of(node))


def _are_one_layer(a: Layer, b: Layer) -> bool:
    has_one_form = attributes_of(a.node) == attributes_of(b.node)
    return has_one_form and all(map(np.array_equal, (a.weights, a.w_zero), (b.weights, b.w_zero)))


def _before_repeat(words: ir.Value) -> ir.Value:
    """onnxruntime keeps a DQ and a Q of 16 bits, although they give back the same codes."""
    if (found := _REPEAT.match(words)) is None or not (grid := grid_of(found.node, UINT16)):
        return words
    return found["words"] if grid == grid_of(maker(found["levels"]), UINT16) else words


def _bytes(anchor: ir.Node, words: ir.Value) -> ir.Value:
    (result,) = add_kernel(anchor, "WordBytes", [words], name=f"{name_of(anchor)}.bytes")
    result.type = ir.TensorType(UINT8)
    return result
