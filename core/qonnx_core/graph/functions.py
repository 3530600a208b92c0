"""Inline model-local functions, and keep track of where each node came from."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from qonnx_core.errors import QonnxError, brief

# Our own functions: their domain, its version, and the name of the codes in each quantizer's body.
DOMAIN, DOMAIN_VERSION, CODES = "qonnx_ops", 1, "codes"
_CALL = "qonnx.call"
_OUTPUT = "qonnx.output"


def inline_functions(model: ir.Model) -> set[str]:
    """Replace each function call by its body, and return the names of the calls.

    Value `v` of the call `n` is then named `n/v`.
    """
    calls: set[str] = set()
    for function in model.functions.values():
        for node in function:
            node.metadata_props[_OUTPUT] = node.outputs[0].name or node.op_type
    kept_names = {value.name for node in model.graph for value in node.outputs}
    for node in model.graph:
        if node.op_identifier() in model.functions:
            node.metadata_props[_CALL] = node.name or node.op_type
    try:
        InlinePass()(model)
    except Exception as error:
        raise QonnxError(
            f"The model's functions are malformed ({brief(error)}). Export it again."
        ) from error
    for node in model.graph:
        if call := node.metadata_props.pop(_CALL, None):
            calls.add(call)
            node.name = f"{call}/{node.metadata_props.pop(_OUTPUT)}"
            if node.outputs[0].name not in kept_names:
                node.outputs[0].name = node.name
    NameFixPass()(model)
    return calls
