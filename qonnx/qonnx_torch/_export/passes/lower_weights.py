"""Store as integers, and to the last bit, the quantized constants that no layer has taken.

They may go straight into another quantizer.
"""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import Builder, replace
from qonnx_torch._capture.quantizers import WeightQuantizer
from qonnx_torch._export.integer_weight import IntegerWeight
from qonnx_torch._export.marks import marks
from qonnx_torch._export.weight_store import Form, WeightStore


def lower_weights(graph: ir.Graph, store: WeightStore) -> None:
    for node, quantizer in marks(graph, WeightQuantizer):
        weight = IntegerWeight.with_offset(
            quantizer.grid, quantizer.codes, quantizer.grid.axis or 0
        )
        result = store.add(node, quantizer, weight, Form.ARITHMETIC)
        builder = Builder(node, quantizer.name)
        if quantizer.is_half:
            for dtype in (ir.DataType.FLOAT16, ir.DataType.FLOAT):
                result = builder.node("Cast", "Cast", [result], to=dtype)
        elif (rest := quantizer.values - quantizer.grid.levels(quantizer.codes)).any():
            result = _add_rest(builder, result, rest)
        replace(node.outputs[0], result)


def _add_rest(builder: Builder, levels: ir.Value, rest: np.ndarray) -> ir.Value:
    """The model's own rounding errors are a few ulp, which bfloat16 mostly holds."""
    narrow = rest.astype(ir.DataType.BFLOAT16.numpy())
    if (narrow.astype(np.float32) == rest).all():
        stored = builder.constant("rest", narrow)
        value = builder.node("rest.Cast", "Cast", [stored], to=ir.DataType.FLOAT)
    else:
        value = builder.constant("rest", rest)
    return builder.node("rest.Add", "Add", [levels, value])
