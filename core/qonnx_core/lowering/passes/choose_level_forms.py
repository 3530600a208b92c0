"""Decide which quantizers write their levels as `(code - zero_point) * scale`.

Integer kernels need that form, but it can differ from the model's own in the last bits. A later
rounding step would see those bits, often right at its thresholds, so there the model's own form
is kept. In a layer, or beside a layer's result, they are lost in the noise of its sums.
"""

from dataclasses import replace

import onnx_ir as ir

from qonnx_core.graph.edits import is_op
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_core.lowering.folded_layer import results_of_layers
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    LevelForm,
    get_placeholder,
    placeholders,
    set_placeholder,
)
from qonnx_core.scheme.quantizers import Float8Quantizer, RoundingStep
from qonnx_core.scheme.term import LEVEL


class ChooseLevelForms(LoweringPass):
    def __init__(self, exact: bool) -> None:
        self._exact = exact

    def apply(self, graph: ir.Graph) -> None:
        noisy = results_of_layers(graph)
        feeds_rounding: set[ir.Value | None] = set()
        for node in reversed(graph):
            blurs = is_op(node, *FLOAT_LAYERS) or (
                is_op(node, "Add", "Sub") and noisy.intersection(node.inputs)
            )
            if _rounds(node) or (feeds_rounding.intersection(node.outputs) and not blurs):
                feeds_rounding.update(node.inputs)
        for node, placeholder in placeholders(graph, ActivationPlaceholder):
            keeps_bits = self._exact or node.outputs[0] in feeds_rounding
            form = LevelForm.EXACT if keeps_bits else LevelForm(0)
            has_tail = (
                placeholder.arithmetic is not None and placeholder.arithmetic.tail is not LEVEL
            )
            same_bits = not has_tail and not placeholder.grid.level_offset.any()
            if placeholder.suits_integer_kernels and (same_bits or not keeps_bits):
                form |= LevelForm.ZERO_POINT
            set_placeholder(node, replace(placeholder, level_form=form))

    def ensures(self, model: ir.Model) -> None:
        self.require_level_forms(model)


def _rounds(node: ir.Node) -> bool:
    kinds = ActivationPlaceholder, Float8Quantizer, RoundingStep
    return any(get_placeholder(node, kind) for kind in kinds)
