"""Let a standard Q follow a sum or a pool of quantized values, so that it runs on codes.

PyTorch's quantizers multiply by the scale's reciprocal, where Q divides. The two part only on
rounding ties, so the exact form is kept where ties are common, as with scales in a simple ratio.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input, is_op
from qonnx_core.graph.traits import Trait, origin
from qonnx_core.lowering.folded_layer import results_of_layers
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    activation_before,
    placeholders,
    set_placeholder,
)
from qonnx_core.lowering.writer import Writer
from qonnx_core.scheme.grid import Rounding
from qonnx_core.scheme.term import X

_RARE_TIES = 0.01
_SAMPLES = 2**14
# In steps.
_TIE = 2.0**-13


class _NotQuantized(Exception):
    pass


class FuseOperators(LoweringPass):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def requires(self, model: ir.Model) -> None:
        self.require_level_forms(model)

    def apply(self, graph: ir.Graph) -> None:
        noisy = results_of_layers(graph) if self._writer.fuses_standard_qdq() else set()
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
            try:
                steps = _typical_values(first_input(node)) / grid.scale
            except _NotQuantized:
                continue
            is_tie = (np.abs(steps % 1 - 0.5) < _TIE) & (grid.qmin < steps) & (steps < grid.qmax)
            if is_tie.mean() <= _RARE_TIES:
                set_placeholder(node, replace(placeholder, fusion_error=float(is_tie.mean() / 2)))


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


def _typical_values(value: ir.Value) -> np.ndarray:
    random = np.random.default_rng(0)

    def draw(operand: ir.Value | None, count: int = 1) -> np.ndarray:
        """The mean of `count` of its levels."""
        placeholder = (
            None if operand is None else activation_before(origin(operand, Trait.PASSES_QDQ))
        )
        if placeholder is None or not placeholder.has_zero_point:
            raise _NotQuantized
        grid = placeholder.grid
        sums = random.integers(0, count * grid.max_code + 1, _SAMPLES)
        return (sums / count - (grid.zero_point or 0)) * float(grid.level_scale)

    node = value.producer()
    if node is None:
        raise _NotQuantized
    if is_op(node, "Add"):
        return draw(node.inputs[0]) + draw(node.inputs[1])
    if is_op(node, "Mul", "MatMul"):
        return draw(node.inputs[0]) * draw(node.inputs[1])
    if is_op(node, "Concat"):
        return np.concatenate([draw(operand) for operand in node.inputs])
    if is_op(node, "GlobalAveragePool", "AveragePool") and not node.attributes.get_int("ceil_mode"):
        shape = first_input(node).shape or ()
        window = node.attributes.get_ints("kernel_shape") or list(shape)[2:]
        # An open size is taken to be large.
        return draw(node.inputs[0], int(np.prod([n if isinstance(n, int) else 15 for n in window])))
    if is_op(node, "Sigmoid"):
        return (1 + np.tanh(draw(node.inputs[0]) / 2)) / 2
    if is_op(node, "LeakyRelu"):
        x = draw(node.inputs[0])
        return np.where(x < 0, x * node.attributes.get_float("alpha", 0.01), x)
    raise _NotQuantized
