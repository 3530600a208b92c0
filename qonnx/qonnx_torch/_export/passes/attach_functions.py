"""Turn the marks of hard activations into calls, and attach each function that is called."""

import functools

import onnx
import onnx_ir as ir

from qonnx_torch import _onnx_functions
from qonnx_torch._export.marks import FunctionCall, marks

_DOMAIN = _onnx_functions.DOMAIN


def attach_functions(model: ir.Model) -> None:
    for node, call in marks(model.graph, FunctionCall):
        node.domain, node.op_type = _DOMAIN.domain, call.function
    for name in sorted({node.op_type for node in model.graph if node.domain == _DOMAIN.domain}):
        function = ir.serde.deserialize_function(_proto(name))
        function.opset_imports[""] = model.opset_imports[""]
        model.functions[function.identifier()] = function
        model.opset_imports[_DOMAIN.domain] = _DOMAIN.version


@functools.cache
def _proto(name: str) -> onnx.FunctionProto:
    return getattr(_onnx_functions, name).to_function_proto()
