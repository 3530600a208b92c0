"""Give a ConvInteger whose input is rounded as the model runs to a kernel."""

import dataclasses

from qonnx_core.graph.edits import constant
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.convolutions import convolution_of
from qonnx_runtime._backends.fusions.volumes import substitute_volume
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.layers.codes import UINT8, Codes
from qonnx_runtime._backends.layers.dense import read_layer
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import name_of, substitute


@fusion(Op("ConvInteger", "x", "weights", "zero"), "DynamicConv")
def dynamic_convolutions(found: Match, backend: Backend) -> None:
    """ConvInteger -> Cast -> Mul -> [Add]"""
    if constant(found["zero"]) is not None:
        return
    layer, x = read_layer(found.node, backend), found["x"]
    require(x.dtype == UINT8 and sizes_of(found["zero"]) in ((), (1,)), "its input is not uint8")
    channels, rank = len(layer.weights), layer.weights.ndim
    chain = Chain(found.result, channels, rank - 2, rank)
    require(chain.take_floats() and chain.is_at("Mul"), "its sums are not scaled right away")
    scale, along = chain.other_operand(), (1, channels, *[1] * (rank - 2))
    require(
        sizes_of(scale) in ((), (1,), along, along[1:]), "its scale is not one for each channel"
    )
    chain.advance()
    bias = chain.take_numbers("Add")
    layer = dataclasses.replace(layer, x=Codes(x), bias=bias, gives_sums=False, result=chain.value)
    operands = layer.float_bias, found["zero"], scale
    if rank == 5:
        return substitute_volume(layer, backend, "DynamicConv", operands, found["zero"])
    weights, attributes = convolution_of(layer, backend)
    attributes["channels_first"] = 1
    substitute(chain.value, "DynamicConv", (x, weights, *operands), attributes, name_of(found.node))
