"""Give integer convolutions to our kernels."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import remove_if_unused
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import substitute_on_codes
from qonnx_runtime._backends.layers.dense import Layer, read_layer
from qonnx_runtime._backends.layers.operators import forms_of
from qonnx_runtime._backends.layers.windows import read_windows, to_first, to_last, transposed_from
from qonnx_runtime._backends.matching.forms import maker
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import OUTRUN, present, require
from qonnx_runtime._backends.matching.substitute import IDENTITY

# With fewer input channels than this, a kernel reads the planes itself: a Transpose would be slow.
THIN = 8


@fusion(Op(forms_of("Conv")), "IntegerConv")
def convolutions(found: Match, backend: Backend) -> None:
    if found.node.op_type == "QLinearConv" and found.node.attributes.get_int("group", 1) == 1:
        require("Conv" not in backend.outrun, OUTRUN)
    layer = read_layer(found.node, backend).with_float_steps()
    (weights, attributes), x = convolution_of(layer, backend), layer.x.value
    if layer.y is None:
        require(not layer.offset.any(), "its result is not quantized")
        constants = [weights, layer.scale, layer.float_bias]
        kernel, rank, attributes["channels_first"] = "IntegerConvToFloat", 0, 1
    else:
        constants = [weights, layer.scale, layer.offset, IDENTITY]
        kernel, rank = "IntegerConv", 0 if layer.operator.channels_last else weights.ndim
    substitute_on_codes(layer.node, layer.result, kernel, [x], constants, attributes, rank)


def convolution_of(layer: Layer, backend: Backend) -> tuple[np.ndarray, dict[str, object]]:
    """The weights and the attributes of its kernel, for an input with the channels last."""
    weights, groups = layer.weights, layer.node.attributes.get_int("group", 1)
    require(weights.ndim in (3, 4), "it slides over more than two axes")
    require(groups > 0 and len(weights) % groups == 0, "its groups do not divide its channels")
    require(not layer.gives_sums, "its sums are not cast to float32 right away")
    attributes = read_windows(layer.node, weights.shape[2:]) | layer.zero_points(backend)
    return weights, attributes | {"group": groups, "channels_first": 0}


@fusion(Op("IntegerConv IntegerConvToFloat", Op("Transpose", name="x"), Const("weights")))
def input_layouts(found: Match, _: Backend) -> None:
    """A convolution reads either layout, and so needs no Transpose where that is as quick."""
    node, weights = found.node, found.array("weights")
    takes_planes = node.attributes.get_int("channels_first")
    is_thin = node.attributes.get_int("group") == 1 and weights.shape[1] < THIN
    require(takes_planes or is_thin, "it reads pixels faster")
    source = transposed_from(found["x"], (to_first if takes_planes else to_last)(weights.ndim))
    node.replace_input_with(0, present(source, "other axes are transposed"))
    remove_if_unused(maker(found["x"]))
    node.attributes.add(ir.AttrInt64("channels_first", int(not takes_planes)))
