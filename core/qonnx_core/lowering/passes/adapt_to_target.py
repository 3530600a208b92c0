"""Let the target rewrite the standard operators that its runtime refuses or gets wrong."""

import onnx_ir as ir

from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import ActivationPlaceholder
from qonnx_core.lowering.writer import Writer


class AdaptToTarget(LoweringPass):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def requires(self, model: ir.Model) -> None:
        # The target looks at Q and DQ nodes.
        self.require_lowered(model, ActivationPlaceholder)

    def apply(self, graph: ir.Graph) -> None:
        for node in list(graph.all_nodes()):
            if node.graph is not None:
                self._writer.adapt(node)
