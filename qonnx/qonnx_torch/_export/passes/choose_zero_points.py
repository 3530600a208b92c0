"""Decide which quantizers write their levels as `(code - zero_point) * scale`.

Integer kernels need that form, but it can differ from the model's own in the last bits. A later
rounding step would see those bits, often right at its thresholds, so there the model's own form
is kept. In a layer, or beside a layer's result, they are lost in the noise of its sums.
"""

import onnx_ir as ir

from qonnx_runtime._graph import is_op
from qonnx_runtime._layers import FLOAT_LAYERS
from qonnx_torch._capture.quantizers import RoundingStep
from qonnx_torch._export.layer import results_of_layers
from qonnx_torch._export.marks import Activation, get_mark, marks
from qonnx_torch._recognize.term import LEVEL


def choose_zero_points(graph: ir.Graph, exact: bool) -> None:
    noisy = results_of_layers(graph)
    feeds_rounding: set[ir.Value | None] = set()
    for node in reversed(graph):
        blurs = is_op(node, *FLOAT_LAYERS) or (
            is_op(node, "Add", "Sub") and noisy.intersection(node.inputs)
        )
        if _rounds(node) or (feeds_rounding.intersection(node.outputs) and not blurs):
            feeds_rounding.update(node.inputs)
    for node, mark in marks(graph, Activation):
        mark.keeps_bits = exact or node.outputs[0] in feeds_rounding
        has_tail = mark.arithmetic is not None and mark.arithmetic.tail is not LEVEL
        same_bits = not has_tail and not mark.grid.level_offset.any()
        mark.has_zero_point = mark.suits_integer_kernels and (same_bits or not mark.keeps_bits)


def _rounds(node: ir.Node) -> bool:
    return bool(get_mark(node, Activation) or get_mark(node, RoundingStep))
