"""Restore the element types that onnxruntime leaves out when it saves an optimized graph.

ONNX's own inference stops at onnxruntime's private operators. Whatever stays unknown here is
simply not rewritten.
"""

import onnx_ir as ir

from qonnx_runtime._graph import is_op, operand

MICROSOFT = "com.microsoft"

_KEEP_TYPE = (
    *("Abs", "Add", "Div", "Max", "Min", "Mul", "Neg", "Reciprocal", "Sign", "Sub", "Sum"),
    *("Ceil", "Clip", "Floor", "Identity", "Round"),
    *("Cos", "Erf", "Exp", "Log", "Pow", "Sin", "Sqrt"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu", "ThresholdedRelu"),
    *("Celu", "Elu", "Gelu", "Mish", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh"),
)
_PRIVATE_KEEP_TYPE = (
    *("FastGelu", "Gelu", "QuickGelu"),
    *("QLinearAdd", "QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid"),
)
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_CHOICES = (
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "And",
    "Not",
    "Or",
    "Where",
)
# Each operator, with its domain, that computes an element from the same element of its inputs.
POINTWISE = {
    *(("", name) for name in (*_KEEP_TYPE, *_QUANTIZERS, *_CHOICES, "Cast")),
    *((MICROSOFT, name) for name in (*_PRIVATE_KEEP_TYPE, *_QUANTIZERS)),
}

_LIKE_FIRST_INPUT = {
    *_KEEP_TYPE,
    *_PRIVATE_KEEP_TYPE,
    *("Concat", "DepthToSpace", "Flatten", "Gather", "Pad", "Reshape", "Resize", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "NhwcMaxPool"),
    *("Conv", "FusedConv", "FusedGemm", "Gemm", "MatMul", "ReorderInput", "ReorderOutput"),
    *("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSoftmax"),
}
# The input whose type the first output has.
_TYPED_BY = dict.fromkeys(_LIKE_FIRST_INPUT, 0) | {
    "DequantizeLinear": 1,
    "QuantizeLinear": 2,
    "QLinearConcat": 1,
    "QLinearConv": 7,
    "QLinearMatMul": 7,
    "QGemm": 8,
    "Where": 1,
}
_ONNXRUNTIME_DOMAINS = ("", MICROSOFT, "com.microsoft.nchwc")


def restore_types(graph: ir.Graph) -> None:
    for node in graph:
        if node.outputs[0].type is None and (dtype := _result_type(node)) is not None:
            for value in node.outputs if is_op(node, "Split") else node.outputs[:1]:
                value.type = ir.TensorType(dtype)


def _result_type(node: ir.Node) -> ir.DataType | None:
    if is_op(node, "Cast"):
        return ir.DataType(node.attributes["to"].as_int())
    if node.domain not in _ONNXRUNTIME_DOMAINS or node.op_type not in _TYPED_BY:
        return None
    if chosen := node.attributes.get_int("output_dtype"):
        return ir.DataType(chosen)
    if (model := operand(node, _TYPED_BY[node.op_type])) is not None:
        return model.dtype
    return ir.DataType.UINT8 if node.op_type == "QuantizeLinear" else None
