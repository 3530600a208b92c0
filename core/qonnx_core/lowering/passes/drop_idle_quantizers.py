"""Drop each quantizer that only sees its own levels, as pt2e puts one after every MaxPool."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input, is_op
from qonnx_core.graph.traits import carried_inputs
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    activation_before,
    placeholders,
)


class DropIdleQuantizers(LoweringPass):
    def requires(self, model: ir.Model) -> None:
        # It changes which quantizer feeds which.
        self.require_level_forms(model, chosen=False)

    def apply(self, graph: ir.Graph) -> None:
        for node, placeholder in placeholders(graph, ActivationPlaceholder):
            # A PACT keeps its named node.
            if placeholder.is_pact or (own := placeholder.exact_levels()) is None:
                continue
            values = _possible_values(first_input(node))
            if values is not None and (own[placeholder.codes(values)] == values).all():
                node.outputs[0].replace_all_uses_with(first_input(node), replace_graph_outputs=True)
                graph.remove(node, safe=True)


def _possible_values(x: ir.Value) -> np.ndarray | None:
    found, reached = [], [x]
    for value in reached:
        if (placeholder := activation_before(value)) is not None:
            if (levels := placeholder.exact_levels()) is None:
                return None
            found.append(levels)
            continue
        node = value.producer()
        if node is None or not (inputs := carried_inputs(node)):
            return None
        if is_op(node, "Relu", "Pad"):
            found.append(np.zeros(1, np.float32))
        reached += [value for value in inputs if value not in reached]
    return np.concatenate(found)
