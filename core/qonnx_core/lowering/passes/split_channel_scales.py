"""Give a quantizer with a scale for each channel a single one, if only depthwise layers read it.

Integer kernels take one scale for their input. But a depthwise sum never mixes channels, so each
channel's scale can join that of its weight. The division by it is left to `FoldChannelFactors`.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, is_op
from qonnx_core.lowering.folded_layer import INPUT_SCALES, fold_layer, results_of_layers
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    FunctionCall,
    get_placeholder,
    placeholders,
    set_placeholder,
)
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.term import LEVEL


class SplitChannelScales(LoweringPass):
    def requires(self, model: ir.Model) -> None:
        self.require_level_forms(model, chosen=False)

    def apply(self, graph: ir.Graph) -> None:
        noisy = results_of_layers(graph)
        for node, placeholder in placeholders(graph, ActivationPlaceholder):
            grid, x, result = placeholder.grid, first_input(node), node.outputs[0]
            if not _is_plain(placeholder) or x.shape is None or result.is_graph_output():
                continue
            # Another division moves last bits, which matters unless a layer has blurred them.
            if _before_activations(x) not in noisy or not all(
                map(_is_depthwise_input, result.uses())
            ):
                continue
            builder, factors = (
                Builder(node, placeholder.name),
                1 / grid.along_axis(grid.scale, len(x.shape)),
            )
            steps = builder.node("Mul", "Mul", [x, builder.constant("factors", factors)])
            steps.type, steps.shape = x.type, x.shape
            node.replace_input_with(0, steps)
            single = Grid.of_scale(1, grid.qmin, grid.qmax)
            set_placeholder(node, replace(placeholder, grid=single, arithmetic=None, own_grid=grid))
            for layer in result.consumers():
                layer.meta[INPUT_SCALES] = grid.level_scale.astype(np.float64)


def _is_plain(placeholder: ActivationPlaceholder) -> bool:
    """Whether it rounds to the nearest multiple of each channel's scale, within 8 bits."""
    grid, own = placeholder.grid, placeholder.arithmetic
    return (
        (grid.axis, grid.block, grid.rounding) == (1, 0, Rounding.HALF_EVEN)
        and grid.qmin <= 0 <= grid.qmax <= grid.qmin + 255
        and bool((grid.scale > 0).all())
        and not (grid.offset.any() or grid.level_offset.any() or placeholder.is_pact)
        and placeholder.has_even_thresholds
        and (own is None or (own.tail is not None and own.tail.idealized() is LEVEL))
    )


def _before_activations(x: ir.Value) -> ir.Value:
    while (node := x.producer()) is not None and (
        is_op(node, "Relu", "LeakyRelu", "Mul") or get_placeholder(node, FunctionCall)
    ):
        x = first_input(node)
    return x


def _is_depthwise_input(use: tuple[ir.Node, int]) -> bool:
    node, place = use
    layer = fold_layer(node) if place == 0 and is_op(node, "Conv") else None
    return layer is not None and layer.quantized_weight is not None and layer.is_depthwise
