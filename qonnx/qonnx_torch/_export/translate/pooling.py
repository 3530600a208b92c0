"""Write `ceil_mode` so that ONNX's shape inference counts the windows that PyTorch does."""

import onnx_ir as ir

from qonnx_core.graph.edits import is_op
from qonnx_core.lowering.padding import has_idle_window, pad_in_place_of_ceil_mode


def settle_ceil_modes(graph: ir.Graph) -> None:
    for node in graph:
        if is_op(node, "AveragePool", "MaxPool") and has_idle_window(node):
            pad_in_place_of_ceil_mode(node)
