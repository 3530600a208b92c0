"""The places where onnxruntime's default optimizer would change a plain Q's results."""

import onnx_ir as ir

from qonnx_runtime._graph import first_input, is_op, producer
from qonnx_runtime._layers import FLOAT_LAYERS
from qonnx_torch._export.marks import Activation, get_mark
from qonnx_torch._export.operators import TRANSPARENT


def would_be_miscompiled(quantizer: ir.Node) -> bool:
    mark = get_mark(quantizer, Activation)
    assert mark is not None
    if mark.is_fused or mark.is_repeat:
        return False
    # The optimizer moves a Q up across these, or drops them.
    x = first_input(quantizer)
    while (node := producer(x, *TRANSPARENT, "Clip")) is not None:
        x = first_input(node)
    if (node := x.producer()) is None:
        return False
    # It merges two Q/DQ pairs in a row.
    if get_mark(node, Activation) is not None:
        return True
    # It rounds a layer's float weights or bias, also where it first joins a MatMul and an Add.
    if is_op(node, "Add"):
        return any(producer(value, *FLOAT_LAYERS) for value in node.inputs)
    # Its integer kernels for these give other codes.
    if is_op(node, "AveragePool"):
        # It adds the zero point before it rounds, which matters where ties are exact.
        has_ties = mark.grid.scale.size == 1 and mark.grid.scale == 1 and mark.grid.qmin % 2
        return bool(has_ties or node.attributes.get_int("ceil_mode", 0))
    return is_op(node, *FLOAT_LAYERS, "Softmax", "Resize")
