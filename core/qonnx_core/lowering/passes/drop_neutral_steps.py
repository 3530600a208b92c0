"""Drop `x + 0`, `x - 0`, `x * 1` and `x / 1`, such as a block's absent shortcut.

onnxruntime drops them too, and then fuses or merges whatever stood on either side. Without them,
the later passes see the graph that its optimizer will see.
"""

import onnx_ir as ir

from qonnx_core.graph.edits import constant, is_op
from qonnx_core.lowering.passes.base import LoweringPass

# The neutral number, and the places where it may stand.
_NEUTRAL = {"Add": (0, (1, 0)), "Sub": (0, (1,)), "Mul": (1, (1, 0)), "Div": (1, (1,))}


class DropNeutralSteps(LoweringPass):
    def requires(self, model: ir.Model) -> None:
        # It changes which quantizer feeds which.
        self.require_level_forms(model, chosen=False)

    def apply(self, graph: ir.Graph) -> None:
        for node in list(graph):
            result = node.outputs[0]
            if (x := _unchanged_operand(node)) is not None and not result.is_graph_output():
                result.replace_all_uses_with(x)
                graph.remove(node, safe=True)


def _unchanged_operand(node: ir.Node) -> ir.Value | None:
    if not is_op(node, *_NEUTRAL):
        return None
    neutral, places = _NEUTRAL[node.op_type]
    for place in places:
        x, array = node.inputs[1 - place], constant(node.inputs[place])
        if x is None or array is None or array.size != 1 or array.item() != neutral:
            continue
        # Otherwise broadcasting would add axes.
        if array.ndim <= len(x.shape or ()):
            return x
    return None
