"""Drop the placeholder after each rounding step of the user's own, and note the tensor it named."""

import onnx_ir as ir

from qonnx_core.graph.edits import first_input
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    placeholders,
)
from qonnx_core.scheme.quantizers import RoundingStep


class LowerRoundingSteps(LoweringPass):
    def __init__(self) -> None:
        self.results: list[tuple[str, ir.Value]] = []

    def requires(self, model: ir.Model) -> None:
        # Lowering a quantizer replaces values, which could be the ones noted here.
        self.require_lowered(model, ActivationPlaceholder)

    def apply(self, graph: ir.Graph) -> None:
        for node, step in placeholders(graph, RoundingStep):
            self.results.append((step.name, first_input(node)))
            node.outputs[0].replace_all_uses_with(first_input(node), replace_graph_outputs=True)
            graph.remove(node, safe=True)
