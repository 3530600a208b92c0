"""Let a convolution do the Pad before it, as in the "same" padding of TensorFlow's models."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    constant,
    first_input,
    only_use,
    operand,
    remove_if_unused,
    replace,
    scalar,
)
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import reordered
from qonnx_runtime._backends.layers.codes import grid_of
from qonnx_runtime._backends.layers.windows import LARGEST_STEP
from qonnx_runtime._backends.matching.forms import made_by, maker
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import present, require

_QUANTIZERS = "QuantizeLinear", "DynamicQuantizeLinear"


@fusion(Op("IntegerConv IntegerConvToFloat DynamicConv", "x", Const("weights")))
def paddings(found: Match, _: Backend) -> None:
    """Pad -> [Q] -> [Transpose] -> the layer"""
    layer, x, rank, between = found.node, found["x"], found.array("weights").ndim, []
    first = 2 if layer.attributes.get_int("channels_first") else 1
    axes, zero = list(range(first, first + rank - 2)), layer.attributes.get_int("x_zero")
    if only_use(x) and (move := made_by(x, "Transpose")):
        order = present(move.attributes.get_ints("perm"), "it reverses its axes")
        axes, x, between = [order[axis] for axis in axes], first_input(move), [x]
    if only_use(x) and (quantizer := made_by(x, *_QUANTIZERS)):
        if layer.op_type == "DynamicConv":
            require(quantizer.outputs[2:] == (layer.inputs[3],), "it has another zero point")
        else:
            require(present(grid_of(quantizer), "it has no grid").zero == zero, "its zero differs")
        x, zero, between = first_input(quantizer), 0, [*between, x]
    else:
        require(layer.op_type != "DynamicConv", "its zero point varies")
    pad = present(made_by(x, "Pad"), "no Pad stands before it")
    fill = 0 if operand(pad, 2) is None else scalar(pad.inputs[2])
    widths = present(constant(operand(pad, 1)), "its padding varies")
    require(fill == zero and not operand(pad, 3) and widths.size == 2 * rank, "it pads otherwise")
    widths = widths.reshape(2, rank)
    pads = widths[:, axes].ravel() + layer.attributes["pads"].as_ints()
    require(widths.min() >= 0 and not np.delete(widths, axes, 1).any(), "it pads other axes")
    require(pads.max() <= LARGEST_STEP, "its padding is too wide")
    require(not layer.attributes.get_int("same_padding"), "the layer has auto_pad")

    (maker(between[-1]) if between else layer).replace_input_with(0, first_input(pad))
    layer.attributes.add(ir.AttrInt64s("pads", pads.tolist()))
    remove_if_unused(pad)
    for value in reversed(between):
        node, shape = maker(value), first_input(maker(value)).shape
        value.shape = reordered(shape, order) if node.op_type == "Transpose" else shape
        # A Q that now follows a DQ on its own grid gives the codes back.
        source = made_by(first_input(node), "DequantizeLinear")
        if source and (grid := grid_of(node)) and grid == grid_of(source):
            replace(value, first_input(source))
