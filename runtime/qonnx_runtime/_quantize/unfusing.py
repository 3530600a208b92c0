"""Take the layers out of onnxruntime's fused operators, as its optimizer leaves them in a file."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, operand, replace
from qonnx_core.graph.fused_layers import split_fused_layer
from qonnx_core.graph.traits import MICROSOFT

# These give a length for each text, which is a mask that both forms of attention read alike.
_LENGTHS = ("EmbedLayerNormalization", "ReduceSum")


def unfuse(graph: ir.Graph) -> None:
    for node in list(graph.all_nodes()):
        if node.domain != MICROSOFT or (weight := constant(operand(node, 1))) is None:
            continue
        if node.op_type in ("FusedConv", "FusedGemm"):
            split_fused_layer(node)
        elif node.op_type == "FusedMatMul" and weight.ndim == 2:
            _to_plain_product(node, weight)
        elif node.op_type == "Attention":
            _split_off_projection(node, weight.shape[1])


def _to_plain_product(node: ir.Node, weight: np.ndarray) -> None:
    get = node.attributes.get_int
    if not any(map(get, ("transA", "transBatchA", "transBatchB"))):
        scaled = (weight.T if get("transB") else weight) * node.attributes.get_float("alpha", 1.0)
        node.replace_input_with(1, Builder(node, str(node.name)).constant("weight", scaled))
        node.domain, node.op_type = "", "MatMul"
        node.attributes.clear()


def _split_off_projection(node: ir.Node, width: int) -> None:
    """MultiHeadAttention is Attention without its weight. It has another form of cache."""
    x, weight, bias, mask, past, scores = (operand(node, place) for place in range(6))
    maker = None if mask is None else mask.producer()
    is_known = mask is None or len(mask.shape or ()) == 2 or (maker and maker.op_type in _LENGTHS)
    has_cache = past is not None or any(y.uses() or y.is_graph_output() for y in node.outputs[1:])
    if not is_known or has_cache or node.attributes.get_int("do_rotary"):
        return
    builder = Builder(node, str(node.name))
    joined = builder.node("projection", "MatMul", [x, weight])
    joined = joined if bias is None else builder.node("bias", "Add", [joined, bias])
    parts, start = [], 0
    for role, size in zip(
        "qkv", node.attributes.get_ints("qkv_hidden_sizes", [width // 3] * 3), strict=True
    ):
        bounds = [builder.constant(role, np.array([n])) for n in (start, start + size, -1)]
        parts.append(builder.node(role, "Slice", [joined, *bounds]))
        start += size
    kept = ("num_heads", "unidirectional", "scale", "mask_filter_value")
    settings = {name: value for name, value in node.attributes.items() if name in kept}
    inputs = [*parts, None, mask, scores]
    replace(
        node.outputs[0], builder.node("heads", "MultiHeadAttention", inputs, MICROSOFT, **settings)
    )
