"""Write averages in the forms for which onnxruntime has integer kernels."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, is_op, operand, replace
from qonnx_core.lowering.passes.base import LoweringPass


class SimplifyPooling(LoweringPass):
    def requires(self, model: ir.Model) -> None:
        # Its nodes decide which operators FuseOperators finds.
        self.require_level_forms(model, chosen=False)

    def apply(self, graph: ir.Graph) -> None:
        for node in graph:
            if is_op(node, "ReduceMean"):
                _to_global_pool(node)
            elif is_op(node, "AveragePool", "MaxPool"):
                _drop_idle_attributes(node)


def _drop_idle_attributes(node: ir.Node) -> None:
    attributes, before, after = node.attributes, first_input(node).shape, node.outputs[0].shape
    # With this attribute, even all ones, a fused AveragePool fails to load.
    if set(attributes.get_ints("dilations", [1])) != {1}:
        return
    attributes.pop("dilations", None)
    # ONNX's checker counts a last window that lies wholly in the padding, which PyTorch drops.
    if before is None or after is None or not all(isinstance(n, int) for n in before[2:]):
        return
    kernel = np.array(attributes.get_ints("kernel_shape"))
    padding = np.reshape(attributes.get_ints("pads", [0, 0]), (2, -1)).sum(axis=0)
    windows = (np.array(before[2:]) + padding - kernel) // attributes.get_ints("strides", [1]) + 1
    if windows.tolist() == list(after[2:]):
        attributes.pop("ceil_mode", None)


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
        # onnxruntime moves a Q up across a Squeeze, but not across a Flatten.
        pooled = builder.constant("axes", np.arange(2, len(x.shape), dtype=np.int64))
        result = builder.node("Squeeze", "Squeeze", [result, pooled])
    replace(node.outputs[0], result)
