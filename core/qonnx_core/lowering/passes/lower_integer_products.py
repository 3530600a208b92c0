"""Give a product of two int8 tensors unsigned operands, with which no kernel saturates."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, is_op, remove_if_unused
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import get_placeholder
from qonnx_core.lowering.weight_store import Form, WeightStore
from qonnx_core.scheme.quantizers import WeightQuantizer


class LowerIntegerProducts(LoweringPass):
    def __init__(self, store: WeightStore) -> None:
        self._store = store

    def apply(self, graph: ir.Graph) -> None:
        for node in list(graph):
            if not is_op(node, "MatMulInteger") or len(node.inputs) > 2:
                continue
            builder, operands = Builder(node, str(node.name)), node.inputs
            node.resize_inputs(4)
            for index, value in enumerate(operands):
                assert value is not None
                maker, dtype = value.producer(), np.uint8
                if index and (quantizer := get_placeholder(maker, WeightQuantizer)) is not None:
                    weight = IntegerWeight.of(quantizer, 1)
                    form = (
                        Form.UNSIGNED
                        if self._store.needs_unsigned(quantizer, weight, 255)
                        else Form.CODES
                    )
                    value = self._store.add(node, quantizer, weight, form)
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
