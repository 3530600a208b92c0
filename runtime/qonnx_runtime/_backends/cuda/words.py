"""The CUDA provider has no Q or DQ for 16 bits. It does have the arithmetic that they stand for."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.codes import UINT16, Codes
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require


@fusion(Op("QuantizeLinear DequantizeLinear", "x"))
def spell_out_words(found: Match, _: Backend) -> None:
    grid = Codes.of(found.node).grid(UINT16, ir.DataType.INT16)
    builder, limits = Builder(found.node, str(found.node.name)), np.iinfo(grid.dtype.numpy())

    def step(op_type: str, x: ir.Value, *numbers: float) -> ir.Value:
        operands = (builder.constant(op_type, np.float32(number)) for number in numbers)
        return builder.node(op_type, op_type, [x, *operands])

    if found.node.op_type == "QuantizeLinear":
        require(found["x"].dtype == ir.DataType.FLOAT, "its input is not float32")
        whole = step("Add", step("Round", step("Div", found["x"], float(grid.scale))), grid.zero)
        y = builder.node(
            "Cast", "Cast", [step("Clip", whole, limits.min, limits.max)], to=grid.dtype
        )
    else:
        whole = builder.node("Cast", "Cast", [found["x"]], to=ir.DataType.FLOAT)
        y = step("Mul", step("Sub", whole, grid.zero), float(grid.scale))
    replace(found.result, y)
