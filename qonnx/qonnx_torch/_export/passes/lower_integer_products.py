"""Give a product of two int8 tensors unsigned operands, with which no kernel saturates."""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import Builder, is_op, remove_if_unused
from qonnx_torch._capture.quantizers import WeightQuantizer
from qonnx_torch._export.integer_weight import IntegerWeight
from qonnx_torch._export.marks import get_mark
from qonnx_torch._export.weight_store import Form, WeightStore


def lower_integer_products(graph: ir.Graph, store: WeightStore) -> None:
    for node in list(graph):
        if not is_op(node, "MatMulInteger") or len(node.inputs) > 2:
            continue
        builder, operands = Builder(node, str(node.name)), node.inputs
        node.resize_inputs(4)
        for index, value in enumerate(operands):
            assert value is not None
            maker, dtype = value.producer(), np.uint8
            if index and (quantizer := get_mark(maker, WeightQuantizer)) is not None:
                weight = IntegerWeight.of(quantizer, 1)
                form = Form.UNSIGNED if store.needs_unsigned(quantizer, weight, 255) else Form.CODES
                value = store.add(node, quantizer, weight, form)
                dtype, shift = weight.container(form is Form.UNSIGNED)  # type: ignore[assignment]
            elif value.dtype == ir.DataType.INT8:
                value, shift = builder.node("Cast", "Cast", [value], to=ir.DataType.UINT8), 128
                value = builder.node(
                    "Xor", "BitwiseXor", [value, builder.constant("sign", dtype(128))]
                )
            else:
                shift = 0
            node.replace_input_with(index, value)
            node.replace_input_with(index + 2, builder.constant("zero_point", dtype(shift)))
            if maker is not None:
                remove_if_unused(maker)
