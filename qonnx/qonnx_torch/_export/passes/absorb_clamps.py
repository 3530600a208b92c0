"""Move a Relu or Clip into the quantizer after it, as bounds on its codes.

Rounding never decreases, so the codes are the same. The layer before then feeds the quantizer
directly, which is what lets it run in integers.
"""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import first_input, operand, producer, remove_if_unused, scalar
from qonnx_runtime._grid import Rounding
from qonnx_torch._export.marks import Activation, marks


def absorb_clamps(graph: ir.Graph) -> None:
    for node, mark in marks(graph, Activation):
        grid = mark.grid
        clamp = producer(first_input(node), "Relu", "Clip")
        # A recognized quantizer has taken in its clamps already.
        if clamp is None or grid.axis is not None or mark.arithmetic is not None:
            continue
        if (bounds := _bounds(clamp)) is None:
            continue
        bottom, top = map(int, grid.codes(np.array(bounds, np.float32)))
        # The PACT function has no lower bound but 0, and ONNX clips no 16-bit codes everywhere.
        takes_bounds = grid.rounding is Rounding.HALF_EVEN and mark.suits_integer_kernels
        if bottom <= top and (takes_bounds or (bottom, top) == (0, grid.top)):
            mark.code_range = bottom, top
            node.replace_input_with(0, first_input(clamp))
            remove_if_unused(clamp)


def _bounds(clamp: ir.Node) -> tuple[float, float] | None:
    if clamp.op_type == "Relu":
        return 0.0, np.inf
    low = -np.inf if operand(clamp, 1) is None else scalar(clamp.inputs[1])
    high = np.inf if operand(clamp, 2) is None else scalar(clamp.inputs[2])
    return None if low is None or high is None else (low, high)
