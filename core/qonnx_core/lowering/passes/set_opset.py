"""Move a graph from the opset that it was translated to, to the one that was asked for.

From 21 to 23, operators only gain types. What opset 17 lacks beyond this pass is left for ONNX's
checker to refuse.
"""

import numpy as np
import onnx
import onnx_ir as ir

from qonnx_core.graph.edits import constant, is_op, operand
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import Dynamic, Recurrence

# New in opset 18, with the value that means what opset 17 does.
_NEW_ATTRIBUTES = {"antialias": 0, "keep_aspect_ratio_policy": "stretch", "noop_with_empty_axes": 0}


class SetOpset(LoweringPass):
    def __init__(self, opset: int) -> None:
        self._opset = opset

    def requires(self, model: ir.Model) -> None:
        # These write operators in the form of the newer opsets.
        self.require_lowered(model, Dynamic, Recurrence)

    def apply(self, graph: ir.Graph) -> None:
        for node in graph.all_nodes():
            node.version = None
            if self._opset < 18 and not node.domain:
                _to_opset_17(node)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model.opset_imports[""] = self._opset
        opsets = [onnx.helper.make_opsetid("", self._opset)]
        model.ir_version = onnx.helper.find_min_ir_version_for(opsets)
        return super().call(model)


def _to_opset_17(node: ir.Node) -> None:
    if is_op(node, "ReduceSum"):
        return
    for name, value in _NEW_ATTRIBUTES.items():
        if name in node.attributes and node.attributes[name].value == value:
            del node.attributes[name]
    if is_op(node, "Split") and (shape := node.inputs[0] and node.inputs[0].shape):
        size = shape[node.attributes.get_int("axis", 0)]
        if isinstance(size, int) and size % len(node.outputs) == 0:
            node.attributes.pop("num_outputs", None)
    if node.op_type.startswith("Reduce") and (axes := constant(operand(node, 1))) is not None:
        node.resize_inputs(1)
        if axes.size:
            node.attributes.add(ir.AttrInt64s("axes", np.ravel(axes).tolist()))
