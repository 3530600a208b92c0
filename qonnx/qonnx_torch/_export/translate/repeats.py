"""Compute each size and mask once. The translator writes them anew for every layer."""

from collections.abc import Hashable

import onnx_ir as ir

# Lowering looks for none of these between a quantizer and its layer.
_ON_MASKS = ("Where", "ReduceMax", "Greater", "Cast", "Unsqueeze")
_ON_SIZES = ("Shape", "Reshape", "Concat", "Squeeze", "Slice", "Gather", "Add", "Mul", "Range")


def merge_repeats(graph: ir.Graph) -> None:
    first: dict[Hashable, ir.Node] = {}
    for node in graph:
        if node.domain or node.outputs[0].is_graph_output():
            continue
        is_size = node.op_type in _ON_SIZES and node.outputs[0].dtype == ir.DataType.INT64
        if not is_size and node.op_type not in _ON_MASKS:
            continue
        attributes = tuple(sorted((name, str(a.value)) for name, a in node.attributes.items()))
        same = first.setdefault((node.op_type, attributes, *map(_identity, node.inputs)), node)
        if same is not node:
            node.outputs[0].replace_all_uses_with(same.outputs[0])
            graph.remove(node, safe=True)


def _identity(value: ir.Value | None) -> Hashable:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size > 8:
        return value
    return tensor.dtype, str(tensor.shape), tensor.tobytes()
