"""Name the layers of a file that do not run in integers, and say why."""

from collections import defaultdict

import onnx_ir as ir

from qonnx_core.graph.edits import is_op
from qonnx_core.graph.float_reasons import UNFUSED, why_float
from qonnx_core.graph.layers import FLOAT_LAYERS, INTEGER_LAYERS, listed_layers
from qonnx_core.text import listed
from qonnx_runtime.internal import kernels_of

_MOST_NAMES = 8


def list_float_layers(model: ir.Model, exact: bool) -> list[str]:
    """A line for each reason."""
    kernels, names = kernels_of(model), defaultdict(list)
    for layer in listed_layers(model.graph):
        kernel = kernels.get(layer.node)
        if layer.node.op_type not in FLOAT_LAYERS or kernel in INTEGER_LAYERS:
            continue
        reason = why_float(layer, kernel or "")
        # Some fusions leave no trace of a node's name.
        if reason != UNFUSED or kernel is not None:
            names["exact=True keeps the model's own arithmetic" if exact else reason].append(
                layer.name
            )
    for node in model.graph:
        if is_op(node, "LSTM", "GRU", "RNN"):
            names["ONNX's recurrent operators take floats"].append(str(node.name))
    return [f"{listed(layers, _MOST_NAMES)}: {reason}" for reason, layers in names.items()]
