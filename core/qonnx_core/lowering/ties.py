"""Estimate how often an operator on quantized values lands halfway between two levels.

That is rare, unless the scales are in a simple ratio: a sum of two tensors with one scale, rounded
to twice that scale, ties on half of its values. An integer kernel may round those the other way.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input, is_op
from qonnx_core.graph.traits import Trait, origin
from qonnx_core.lowering.placeholders import activation_before
from qonnx_core.scheme.grid import Grid

# The largest share of ties that may be left to an integer kernel.
RARE_TIES = 0.01
_SAMPLES = 2**14
# How near to a tie, in steps, float32 rounding errors decide.
_TIE = 2.0**-13
# Stands for the length of a dynamic axis in a pool's window.
_OPEN_SIZE = 15


def tie_share(value: ir.Value, grid: Grid) -> float | None:
    """For codes that are spread evenly. None unless `value` is computed straight from codes."""
    node = value.producer()
    if node is None or (grids := operand_grids(node)) is None:
        return None
    if (values := _typical_values(node, grids)) is None:
        return None
    steps = values / grid.scale
    is_tie = (np.abs(steps % 1 - 0.5) < _TIE) & (grid.qmin < steps) & (steps < grid.qmax)
    return float(is_tie.mean())


def operand_grids(node: ir.Node) -> list[Grid] | None:
    """None unless each operand comes from a DQ."""
    operands = (origin(value, Trait.PASSES_QDQ) for value in node.inputs if value is not None)
    sources = [activation_before(value) for value in operands]
    grids = [source.grid for source in sources if source is not None and source.has_zero_point]
    return grids if len(grids) == len(sources) else None


def _typical_values(node: ir.Node, grids: list[Grid]) -> np.ndarray | None:
    random = np.random.default_rng(0)

    def draw(grid: Grid, count: int = 1) -> np.ndarray:
        """The mean of `count` of its levels."""
        sums = random.integers(0, count * grid.max_code + 1, _SAMPLES)
        return (sums / count - (grid.zero_point or 0)) * float(grid.level_scale)

    if is_op(node, "Add"):
        return draw(grids[0]) + draw(grids[1])
    if is_op(node, "Mul", "MatMul"):
        return draw(grids[0]) * draw(grids[1])
    if is_op(node, "Concat"):
        return np.concatenate([draw(grid) for grid in grids])
    if is_op(node, "GlobalAveragePool", "AveragePool") and not node.attributes.get_int("ceil_mode"):
        shape = first_input(node).shape or ()
        window = node.attributes.get_ints("kernel_shape") or list(shape)[2:]
        return draw(
            grids[0], int(np.prod([n if isinstance(n, int) else _OPEN_SIZE for n in window]))
        )
    if is_op(node, "Sigmoid"):
        return (1 + np.tanh(draw(grids[0]) / 2)) / 2
    if is_op(node, "LeakyRelu"):
        x = draw(grids[0])
        return np.where(x < 0, x * node.attributes.get_float("alpha", 0.01), x)
    return None
