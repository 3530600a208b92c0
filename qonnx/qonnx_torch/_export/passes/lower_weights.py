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
        if quantizer.affine is not None and (result := _as_affine(node, quantizer, store)):
            replace(node.outputs[0], result)
            continue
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


def _as_affine(node: ir.Node, quantizer: WeightQuantizer, store: WeightStore) -> ir.Value | None:
    builder, affine = Builder(node, quantizer.name), quantizer.affine
    assert affine is not None
    if affine.block:
        narrow = (ir.DataType.UINT4 if quantizer.grid.top < 16 else ir.DataType.UINT8).numpy()
        inputs = [
            store.add_codes(builder, quantizer, narrow),
            builder.constant("scale", affine.scale),
            builder.constant("zero_point", affine.zero_point.astype(np.uint8).astype(narrow)),
        ]
        op_type = "DequantizeLinear"
        return builder.node(op_type, op_type, inputs, axis=1, block_size=affine.block)
    # Some of PyTorch's operators compute this in float64.
    for dtype in (np.float32, np.float64):
        scale, zero_point = affine.scale.astype(dtype), affine.zero_point.astype(dtype)
        if (((quantizer.codes - zero_point) * scale).astype(np.float32) == quantizer.values).all():
            result = store.add_codes(builder, quantizer, quantizer.codes.dtype)
            result = builder.node("Cast", "Cast", [result], to=ir.DataType.from_numpy(scale.dtype))
            result = builder.node(
                "Sub", "Sub", [result, builder.constant("zero_point", zero_point)]
            )
            result = builder.node("Mul", "Mul", [result, builder.constant("scale", scale)])
            return builder.node("Cast", "Cast", [result], to=ir.DataType.FLOAT)
    return None


def _add_rest(builder: Builder, levels: ir.Value, rest: np.ndarray) -> ir.Value:
    """The model's own rounding errors are a few ulp, which bfloat16 mostly holds."""
    narrow = rest.astype(ir.DataType.BFLOAT16.numpy())
    if (narrow.astype(np.float32) == rest).all():
        stored = builder.constant("rest", narrow)
        value = builder.node("rest.Cast", "Cast", [stored], to=ir.DataType.FLOAT)
    else:
        value = builder.constant("rest", rest)
    return builder.node("rest.Add", "Add", [levels, value])
