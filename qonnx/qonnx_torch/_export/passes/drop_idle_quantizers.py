"""Drop each quantizer that only sees its own levels, as pt2e puts one after every MaxPool."""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import first_input, is_op
from qonnx_torch._export.marks import Activation, activation_before, marks
from qonnx_torch._export.operators import carried_inputs


def drop_idle_quantizers(graph: ir.Graph) -> None:
    for node, mark in marks(graph, Activation):
        # A PACT keeps its named node.
        if mark.is_pact or (own := mark.exact_levels()) is None:
            continue
        values = _possible_values(first_input(node))
        if values is not None and (own[mark.codes(values)] == values).all():
            node.outputs[0].replace_all_uses_with(first_input(node), replace_graph_outputs=True)
            graph.remove(node, safe=True)


def _possible_values(x: ir.Value) -> np.ndarray | None:
    found, reached = [], [x]
    for value in reached:
        if (mark := activation_before(value)) is not None:
            if (levels := mark.exact_levels()) is None:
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
