"""Restore the element types that onnxruntime leaves out when it saves an optimized graph.

ONNX's own inference stops at onnxruntime's private operators. Whatever stays unknown here is
simply not rewritten.
"""

import onnx_ir as ir

from qonnx_core.graph.edits import is_op, operand
from qonnx_core.graph.traits import ONNXRUNTIME_DOMAINS, Trait, has_trait

# The input whose type the first output has, where that is not the first.
_TYPED_BY = {
    "DequantizeLinear": 1,
    "QuantizeLinear": 2,
    "QLinearConcat": 1,
    "QLinearConv": 7,
    "QLinearMatMul": 7,
    "QGemm": 8,
    "Where": 1,
}


def restore_types(graph: ir.Graph) -> None:
    for node in graph:
        if node.outputs[0].type is None and (dtype := _result_type(node)) is not None:
            for value in node.outputs if is_op(node, "Split") else node.outputs[:1]:
                value.type = ir.TensorType(dtype)


def _result_type(node: ir.Node) -> ir.DataType | None:
    if is_op(node, "Cast"):
        return ir.DataType(node.attributes["to"].as_int())
    place = 0 if has_trait(node, Trait.KEEPS_TYPE) else _TYPED_BY.get(node.op_type)
    if node.domain not in ONNXRUNTIME_DOMAINS or place is None:
        return None
    if chosen := node.attributes.get_int("output_dtype"):
        return ir.DataType(chosen)
    if (model := operand(node, place)) is not None:
        return model.dtype
    return ir.DataType.UINT8 if node.op_type == "QuantizeLinear" else None
