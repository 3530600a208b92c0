"""Write averages in the forms for which onnxruntime has integer kernels."""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import Builder, constant, first_input, is_op, operand, replace


def simplify_pooling(graph: ir.Graph) -> None:
    for node in graph:
        if is_op(node, "ReduceMean"):
            _to_global_pool(node)
        # With this attribute, even all ones, the fused graph fails to load.
        elif is_op(node, "AveragePool") and set(node.attributes.get_ints("dilations", ())) == {1}:
            del node.attributes["dilations"]


def _to_global_pool(node: ir.Node) -> None:
    x, axes = first_input(node), constant(operand(node, 1))
    if axes is None or x.shape is None or len(x.shape) < 3 or x.dtype != ir.DataType.FLOAT:
        return
    if sorted(np.ravel(axes) % len(x.shape)) != list(range(2, len(x.shape))):
        return
    builder = Builder(node, str(node.name).rpartition(".")[0] or "mean")
    result = builder.node("GlobalAveragePool", "GlobalAveragePool", [x])
    result.type, result.shape = x.type, ir.Shape([*x.shape[:2], *[1] * (len(x.shape) - 2)])
    if not node.attributes.get_int("keepdims", 1):
        result = builder.node("Flatten", "Flatten", [result])
    replace(node.outputs[0], result)
