"""Restore the element types that onnxruntime leaves out when it saves an optimized graph.

ONNX's own inference stops at onnxruntime's private operators. Whatever stays unknown here is
simply not rewritten.
"""

import onnx_ir as ir

from qonnx_runtime._graph import operand

_LIKE_FIRST_INPUT = {
    *("Abs", "Add", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mul", "Neg", "Round", "Sub"),
    *("HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
    *("Concat", "DepthToSpace", "Flatten", "Pad", "Reshape", "Resize", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "NhwcMaxPool"),
    *("Conv", "FusedConv", "FusedGemm", "Gemm", "MatMul", "ReorderInput", "ReorderOutput"),
    *("QLinearAdd", "QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu"),
    *("QLinearMul", "QLinearSigmoid", "QLinearSoftmax"),
}
# The input whose type the first output has.
_TYPED_BY = dict.fromkeys(_LIKE_FIRST_INPUT, 0) | {
    "DequantizeLinear": 1,
    "QuantizeLinear": 2,
    "QLinearConcat": 1,
    "QLinearConv": 7,
    "QLinearMatMul": 7,
    "QGemm": 8,
}
_ONNXRUNTIME_DOMAINS = ("", "com.microsoft", "com.microsoft.nchwc")


def restore_types(graph: ir.Graph) -> None:
    for node in graph:
        if node.domain not in _ONNXRUNTIME_DOMAINS or node.op_type not in _TYPED_BY:
            continue
        model = operand(node, _TYPED_BY[node.op_type])
        is_open = node.outputs[0].type is None and not node.attributes.get_int("output_dtype")
        if is_open and model is not None and model.dtype is not None:
            node.outputs[0].type = ir.TensorType(model.dtype)
