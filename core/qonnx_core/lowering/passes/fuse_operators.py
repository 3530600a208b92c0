"""Let a standard Q follow a sum or a pool of quantized values, so that it runs on codes.

PyTorch's quantizers multiply by the scale's reciprocal, where Q divides. The two part only on
rounding ties, so the exact form is kept where ties are common, as with scales in a simple ratio.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input
from qonnx_core.lowering.folded_layer import results_of_layers
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    activation_before,
    placeholders,
    set_placeholder,
)
from qonnx_core.lowering.ties import RARE_TIES, tie_share
from qonnx_core.lowering.writer import Writer
from qonnx_core.scheme.grid import Rounding
from qonnx_core.scheme.term import X


class FuseOperators(LoweringPass):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def requires(self, model: ir.Model) -> None:
        self.require_level_forms(model)

    def apply(self, graph: ir.Graph) -> None:
        noisy = results_of_layers(graph) if self._writer.fuses_standard_qdq else set()
        for node, placeholder in placeholders(graph, ActivationPlaceholder):
            grid, own = placeholder.grid, placeholder.arithmetic
            if own is None or placeholder.is_fused or not placeholder.has_even_thresholds:
                continue
            if (
                grid.axis is not None
                or grid.max_code > 255
                or grid.rounding is not Rounding.HALF_EVEN
            ):
                continue
            if grid.offset or not 0 <= -grid.qmin <= 255:
                continue
            if (before := activation_before(first_input(node))) is not None:
                _keep_codes(node, placeholder, before)
            if own.head is X:
                continue
            if first_input(node) in noisy:
                set_placeholder(node, replace(placeholder, fusion_error=0.0))
                continue
            ties = tie_share(first_input(node), grid)
            if ties is not None and ties <= RARE_TIES:
                set_placeholder(node, replace(placeholder, fusion_error=ties / 2))


def _keep_codes(
    node: ir.Node, placeholder: ActivationPlaceholder, before: ActivationPlaceholder
) -> None:
    """If it only gives the codes before it other levels, onnxruntime can cancel its Q."""
    grid, levels = before.grid, before.exact_levels()
    if levels is None or not before.has_zero_point or grid.zero_point != -placeholder.grid.qmin:
        return
    own = placeholder.exact_levels()
    # onnxruntime merges two standard Q/DQ pairs.
    if own is None or len(own) != len(levels) or np.allclose(own, levels, 1e-5, 0):
        return
    if (placeholder.codes(levels) == np.arange(len(levels))).all():
        grid = replace(placeholder.grid, scale=grid.level_scale)
        set_placeholder(node, replace(placeholder, grid=grid, is_repeat=True, fusion_error=0.0))
