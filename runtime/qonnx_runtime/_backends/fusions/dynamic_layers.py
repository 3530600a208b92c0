"""Give a layer whose input is rounded as the model runs to a kernel."""

import dataclasses

import onnx_ir as ir

from qonnx_core.graph.edits import constant
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.convolutions import convolution_of
from qonnx_runtime._backends.fusions.volumes import substitute_volume
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.layers.codes import UINT8, Codes
from qonnx_runtime._backends.layers.dense import Layer, read_layer
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import present, require
from qonnx_runtime._backends.matching.substitute import name_of, substitute


@fusion(Op("ConvInteger", "x", "weights", "zero"), "DynamicConv")
def dynamic_convolutions(found: Match, backend: Backend) -> None:
    if constant(found["zero"]) is not None:
        return
    layer, scale = _read(found, backend)
    operands = layer.float_bias, found["zero"], scale
    if layer.weights.ndim == 5:
        return substitute_volume(layer, backend, "DynamicConv", operands, found["zero"])
    weights, attributes = convolution_of(layer, backend)
    attributes["channels_first"] = 1
    inputs = found["x"], weights, *operands
    substitute(layer.result, "DynamicConv", inputs, attributes, name_of(found.node))


@fusion(Op("MatMulInteger", "x", "weights", "zero"), "DynamicMatMul")
def dynamic_products(found: Match, backend: Backend) -> None:
    if constant(found["zero"]) is not None:
        return
    layer, scale = _read(found, backend)
    inputs = found["x"], layer.weights, layer.float_bias, found["zero"], scale
    attributes = layer.zero_points(backend)
    substitute(layer.result, "DynamicMatMul", inputs, attributes, name_of(found.node))


def _read(found: Match, backend: Backend) -> tuple[Layer, ir.Value]:
    """sums -> Cast -> Mul -> [Add]. Returns the layer without its grid, and that Mul's scale."""
    layer, x = read_layer(found.node, backend), found["x"]
    require(x.dtype == UINT8 and sizes_of(found["zero"]) in ((), (1,)), "its input is not uint8")
    chain = layer.following_steps()
    require(chain.take_floats() and chain.is_at("Mul"), "its sums are not scaled right away")
    scale = present(chain.other_operand(), "it has no scale")
    along = (1, chain.channels, *[1] * chain.later_axes)[-chain.rank :]
    require(
        sizes_of(scale) in ((), (1,), along, along[1:]), "its scale is not one for each channel"
    )
    chain.advance()
    bias = chain.take_numbers("Add")
    layer = dataclasses.replace(layer, x=Codes(x), bias=bias, gives_sums=False, result=chain.value)
    return layer, scale
