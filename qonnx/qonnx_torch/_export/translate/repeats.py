"""Compute each size and mask once. The translator writes them anew for every layer."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, is_op, replace

# Lowering looks for none of these between a quantizer and its layer.
_ON_MASKS = ("Where", "ReduceMax", "Greater", "Cast", "Unsqueeze")
_ON_SIZES = ("Shape", "Reshape", "Concat", "Squeeze", "Slice", "Gather", "Add", "Mul", "Range")


def settle_reshapes(graph: ir.Graph) -> None:
    """Give a constant to each Reshape that only splits or merges axes of fixed sizes."""
    for node in graph:
        x, y = first_input(node) if is_op(node, "Reshape") else None, node.outputs[0]
        if x is None or x.shape is None or y.shape is None or y.shape.has_unknown_dim():
            continue
        if x.shape == y.shape and not y.is_graph_output():
            replace(y, x)
            continue
        # A 0 keeps the input's size.
        sizes = [n if isinstance(n, int) else 0 for n in y.shape]
        if all(
            n or x.shape[axis : axis + 1] == y.shape[axis : axis + 1]
            for axis, n in enumerate(sizes)
        ):
            shape = Builder(node, str(node.name)).constant("shape", np.array(sizes, np.int64))
            node.replace_input_with(1, shape)
            node.attributes.pop("allowzero", None)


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
