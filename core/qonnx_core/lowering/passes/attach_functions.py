"""Turn the placeholders of hard activations into calls, and attach each function that is called."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from qonnx_core.graph.functions import DOMAIN, DOMAIN_VERSION
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    FunctionCall,
    placeholders,
)

# The body of one of our functions, by its name.
Bodies = Callable[[str], onnx.FunctionProto]


class AttachFunctions(LoweringPass):
    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies

    def requires(self, model: ir.Model) -> None:
        # A PACT becomes a call too.
        self.require_lowered(model, ActivationPlaceholder)

    def apply(self, graph: ir.Graph) -> None:
        for node, call in placeholders(graph, FunctionCall):
            node.domain, node.op_type = DOMAIN, call.function

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result = super().call(model)
        for name in sorted({node.op_type for node in model.graph if node.domain == DOMAIN}):
            function = ir.serde.deserialize_function(self._bodies(name))
            function.opset_imports[""] = model.opset_imports[""]
            model.functions[function.identifier()] = function
            model.opset_imports[DOMAIN] = DOMAIN_VERSION
        return result
