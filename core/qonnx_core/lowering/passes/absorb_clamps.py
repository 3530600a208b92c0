"""Move a Relu or Clip into the quantizer after it, as bounds on its codes.

Rounding never decreases, so the codes are the same. The layer before then feeds the quantizer
directly, which is what lets it run in integers.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input, operand, producer, remove_if_unused, scalar
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    placeholders,
    set_placeholder,
)
from qonnx_core.scheme.grid import Rounding


class AbsorbClamps(LoweringPass):
    def requires(self, model: ir.Model) -> None:
        # It changes which quantizer feeds which.
        self.require_level_forms(model, chosen=False)

    def apply(self, graph: ir.Graph) -> None:
        for node, placeholder in placeholders(graph, ActivationPlaceholder):
            grid = placeholder.grid
            clamp = producer(first_input(node), "Relu", "Clip")
            # A recognized quantizer has taken in its clamps already.
            if clamp is None or grid.axis is not None or placeholder.arithmetic is not None:
                continue
            if (bounds := _bounds(clamp)) is None:
                continue
            bottom, max_code = map(int, grid.codes(np.array(bounds, np.float32)))
            # The PACT function has no lower bound but 0, and ONNX clips no 16-bit codes everywhere.
            takes_bounds = grid.rounding is Rounding.HALF_EVEN and placeholder.suits_integer_kernels
            if bottom <= max_code and (takes_bounds or (bottom, max_code) == (0, grid.max_code)):
                set_placeholder(node, replace(placeholder, code_range=(bottom, max_code)))
                node.replace_input_with(0, first_input(clamp))
                remove_if_unused(clamp)


def _bounds(clamp: ir.Node) -> tuple[float, float] | None:
    if clamp.op_type == "Relu":
        return 0.0, np.inf
    low = -np.inf if operand(clamp, 1) is None else scalar(clamp.inputs[1])
    high = np.inf if operand(clamp, 2) is None else scalar(clamp.inputs[2])
    return None if low is None or high is None else (low, high)
