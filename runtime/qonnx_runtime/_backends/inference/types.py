"""The element types that onnxruntime leaves out when it saves an optimized graph.

Those that a file declares are right, since onnxruntime refuses it otherwise. Whatever stays unknown
is simply not rewritten.
"""

import onnx
import onnx_ir as ir

from qonnx_core.graph.edits import operand
from qonnx_core.graph.traits import ONNXRUNTIME_DOMAINS, Trait, has_trait

# For the operators that ONNX does not define: the input whose type the first output has.
_TYPED_BY = {
    **dict.fromkeys(("Attention", "GroupQueryAttention", "MultiHeadAttention"), 0),
    **dict.fromkeys(("BiasGelu", "DynamicQuantizeMatMul", "FusedMatMul", "MatMulNBits"), 0),
    **dict.fromkeys(("GlobalMaxPool", "RotaryEmbedding", "Upsample"), 0),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), 0),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), 0),
    **dict.fromkeys(("DequantizeLinear", "QLinearConcat", "QLinearWhere"), 1),
    **dict.fromkeys(("EmbedLayerNormalization", "GatherBlockQuantized"), 2),
    **dict.fromkeys(("MatMulIntegerToFloat", "QuantizeLinear"), 2),
    "QLinearConv": 7,
    "QGemm": 8,
}


def result_types(node: ir.Node, schema: onnx.defs.OpSchema | None) -> list[ir.DataType | None]:
    """Of its first outputs, as far as its attributes and the types of its inputs tell."""
    if node.domain not in ONNXRUNTIME_DOMAINS:
        return []
    if chosen := node.attributes.get_int("output_dtype"):
        return [ir.DataType(chosen)]
    place = 0 if has_trait(node, Trait.KEEPS_TYPE) else _TYPED_BY.get(node.op_type)
    if place is not None and (model := operand(node, place)) is not None:
        if not isinstance(model.type, ir.TensorType):
            return []
        if node.op_type == "Split":
            return [model.dtype] * len(node.outputs)
        # The fourth result of a norm with a skip is the sum.
        return [model.dtype, *[None, None, model.dtype] * node.op_type.startswith("Skip")]
    match node.op_type:
        case "QuantizeLinear":
            return [ir.DataType.UINT8]
        case "QGemm":
            return [ir.DataType.FLOAT]
        case "Cast":
            return [ir.DataType(node.attributes["to"].as_int())]
        case "If" | "Loop" | "Scan":
            body = next(a.as_graph() for a in node.attributes.values() if a.type == a.type.GRAPH)
            results = body.outputs[-len(node.outputs) :]
            return [y.dtype if isinstance(y.type, ir.TensorType) else None for y in results]
    return [] if schema is None else _by_schema(node, schema)


def _by_schema(node: ir.Node, schema: onnx.defs.OpSchema) -> list[ir.DataType | None]:
    pairs = zip(schema.inputs, node.inputs, strict=False)
    bound = {formal.type_str: x.dtype for formal, x in pairs if x and type(x.type) is ir.TensorType}
    return [bound.get(formal.type_str) or _only_type(formal.types) for formal in schema.outputs]


def _only_type(names: set[str]) -> ir.DataType | None:
    name = next(iter(names)).removeprefix("tensor(").removesuffix(")") if len(names) == 1 else ""
    return ir.DataType.__members__.get(name.upper())
