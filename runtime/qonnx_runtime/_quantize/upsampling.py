"""Write a vocoder's transposed convolutions over one axis as plain ones, which run in integers.

With a stride s, each of the s phases of the result is a convolution with every s-th tap.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, is_op, operand, replace
from qonnx_runtime._quantize.folding import WRITTEN_AS


def split_into_phases(graph: ir.Graph) -> None:
    for node in list(graph):
        weight = constant(node.inputs[1]) if is_op(node, "ConvTranspose") else None
        if weight is not None and weight.ndim == 3 and _is_plain(node):
            _split(node, weight)


def _is_plain(node: ir.Node) -> bool:
    get = node.attributes
    has_sizes = "output_shape" in get or get.get_string("auto_pad", "NOTSET") != "NOTSET"
    has_steps = {get.get_int("group", 1), *get.get_ints("dilations", [1])} != {1}
    has_bias = operand(node, 2) is None or constant(node.inputs[2]) is not None
    return has_bias and not (has_sizes or has_steps or any(get.get_ints("output_padding", ())))


def _split(node: ir.Node, weight: np.ndarray) -> None:
    (inputs, outputs, size), builder = weight.shape, Builder(node, str(node.name))
    (stride,), (before, after) = (
        node.attributes.get_ints(*each) for each in (("strides", [1]), ("pads", [0, 0]))
    )
    taps = -(-size // stride)
    padded = np.pad(weight, ((0, 0), (0, 0), (0, spare := taps * stride - size)))
    phases = padded.reshape(inputs, outputs, taps, stride)[:, :, ::-1].transpose(1, 3, 0, 2)
    operands = [node.inputs[0], builder.constant("phases", phases.reshape(-1, inputs, taps))]
    if (bias := constant(operand(node, 2))) is not None:
        operands.append(builder.constant("phases.bias", bias.repeat(stride)))

    y = builder.node("phases", "Conv", operands, pads=[taps - 1] * 2)
    layer = y.producer()
    assert layer is not None
    layer.name, layer.metadata_props[WRITTEN_AS] = node.name, node.op_type
    y = builder.op(
        "Transpose", builder.op("Reshape", y, [0, outputs, stride, -1]), perm=[0, 1, 3, 2]
    )
    y, end = builder.op("Reshape", y, [0, outputs, -1]), -(after + spare) or np.iinfo(np.int64).max
    replace(node.outputs[0], builder.op("Slice", y, [before], [end], [2]))
