"""A depthwise layer whose input has a scale and a zero point for each channel, as NNCF writes it.

Its sums never mix channels. So the scales join its weights', and the zero points its bias.
"""

import itertools

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, operand, remove_if_unused
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import transposed
from qonnx_runtime._backends.layers.codes import UINT8, Codes
from qonnx_runtime._backends.layers.dense import real_bias
from qonnx_runtime._backends.layers.windows import read_windows, to_first, to_last
from qonnx_runtime._backends.matching.forms import maker
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import add_kernel, name_of

_SIZES = "qonnx_padded_sizes"
_WEIGHTS = Op("DequantizeLinear", Const("codes"), name="weights")


@fusion(Op("Conv", Op("DequantizeLinear", name="x"), _WEIGHTS), "PadPixels")
def channel_ranges(found: Match, _: Backend) -> None:
    node, codes = found.node, found.array("codes")
    sources = maker(found["x"]), maker(found["weights"])
    (x, w), channels = map(Codes.of, sources), len(codes)
    if (given := constant(x.scale)) is None or given.size == 1:
        return
    is_depthwise = codes.shape[:2] == (node.attributes.get_int("group"), 1) and codes.ndim == 4
    require(is_depthwise and x.axis == 1 and x.dtype == UINT8, "its input has several scales")
    per_row = channels if w.axis == 0 else 1
    scale, zeros = x.scales(channels) * w.scales(per_row), x.zeros(channels)
    windows, w_zero = read_windows(node, codes.shape[2:]), w.zeros(per_row)
    require(not windows["same_padding"], "it has auto_pad")
    sums = (codes.reshape(channels, -1).astype(np.int32) - w_zero[:, None]).sum(1)
    bias = real_bias(operand(node, 2), channels) - (zeros - zeros[0]) * sums * scale.astype(float)

    builder, image = Builder(node, name_of(node)), x.value
    if (zeros != zeros[0]).any() and any(windows["pads"]):
        inputs = transposed(node, image, to_last(4)), zeros.astype(np.uint8)
        (padded,) = add_kernel(node, "PadPixels", inputs, {"pads": windows["pads"]})
        # Its rank is needed later. Each new size gets a name of its own.
        assert node.graph is not None
        numbers = node.graph.meta.setdefault(_SIZES, itertools.count())
        padded.type = image.type
        padded.shape = ir.Shape([*(f"padded_{next(numbers)}" for _ in range(3)), channels])
        image = transposed(node, padded, to_first(4))
        node.attributes.pop("pads")
    w_zeros = np.broadcast_to(w_zero, channels).astype(codes.dtype)
    operands = (
        builder.op("DequantizeLinear", image, np.float32(1), np.uint8(zeros[0])),
        builder.op("DequantizeLinear", found["codes"], scale, w_zeros, axis=0),
        builder.constant("bias", bias.astype(np.float32)),
    )
    node.resize_inputs(len(operands))
    for place, value in enumerate(operands):
        value.type = ir.TensorType(ir.DataType.FLOAT)
        node.replace_input_with(place, value)
    for source in sources:
        remove_if_unused(source)
