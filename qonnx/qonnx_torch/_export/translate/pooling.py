"""Write `ceil_mode` so that ONNX's shape inference counts the windows that PyTorch does."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import is_op


def settle_ceil_modes(graph: ir.Graph) -> None:
    for node in graph:
        if is_op(node, "AveragePool", "MaxPool"):
            _pad_in_place_of_ceil_mode(node)


def _pad_in_place_of_ceil_mode(node: ir.Node) -> None:
    """PyTorch drops a last window that lies wholly in the padding. So does this, at any size."""
    attributes = node.attributes
    if not attributes.get_int("ceil_mode") or max(attributes.get_ints("dilations", [1])) > 1:
        return
    kernel = np.array(attributes.get_ints("kernel_shape"))
    begins, ends = np.reshape(attributes.get_ints("pads", [0, 0] * len(kernel)), (2, -1))
    reach = ends + attributes.get_ints("strides", [1]) - 1
    counts_padding = attributes.get_int("count_include_pad") and (begins.any() or ends.any())
    if (reach >= kernel).any() and not counts_padding:
        pads = [*begins.tolist(), *np.minimum(reach, kernel - 1).tolist()]
        attributes.add(ir.AttrInt64s("pads", pads))
        attributes.pop("ceil_mode")
        attributes.pop("count_include_pad", None)
