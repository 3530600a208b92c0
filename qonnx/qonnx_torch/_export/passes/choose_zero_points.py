"""Decide which quantizers write their levels as `(code - zero_point) * scale`.

Integer kernels need that form, but it can differ from `low + scale * code` in the last bits. A
later rounding step would see those bits, often right at its thresholds, so there the model's own
form is kept. After a layer they are lost in the noise of its sums.
"""

import onnx_ir as ir

from qonnx_runtime._graph import is_op
from qonnx_torch._capture.quantizers import RoundingStep
from qonnx_torch._export.marks import Activation, get_mark, marks
from qonnx_torch._export.operators import LAYERS


def choose_zero_points(graph: ir.Graph) -> None:
    feeds_rounding: set[ir.Value | None] = set()
    for node in reversed(graph):
        rounds = get_mark(node, Activation) or get_mark(node, RoundingStep)
        if rounds or (feeds_rounding.intersection(node.outputs) and not is_op(node, *LAYERS)):
            feeds_rounding.update(node.inputs)
    for node, mark in marks(graph, Activation):
        same_bits = not mark.grid.level_offset.any()
        mark.has_zero_point = mark.suits_integer_kernels and (
            same_bits or node.outputs[0] not in feeds_rounding
        )
