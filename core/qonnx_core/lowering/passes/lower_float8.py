"""Write each FP8 quantizer of an activation as a Q and a DQ."""

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.graph.edits import Builder, first_input, producer, replace
from qonnx_core.lowering.opsets import FIRST_OPSET_WITH_FLOAT8
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import placeholders
from qonnx_core.lowering.writer import Writer
from qonnx_core.scheme.quantizers import Float8Quantizer


class LowerFloat8(LoweringPass):
    def __init__(self, writer: Writer, opset: int) -> None:
        self._writer, self._opset = writer, opset
        # Each with its DQ's result.
        self.written: list[tuple[Float8Quantizer, ir.Value]] = []

    def apply(self, graph: ir.Graph) -> None:
        for node, quantizer in placeholders(graph, Float8Quantizer):
            if self._opset < FIRST_OPSET_WITH_FLOAT8:
                raise QonnxError(
                    f"The quantizer {quantizer.name} is FP8, which opset {self._opset} lacks. Use "
                    f"opset {FIRST_OPSET_WITH_FLOAT8} or later."
                )
            levels = self._write(Builder(node, quantizer.name), first_input(node), quantizer)
            replace(node.outputs[0], levels)
            self.written.append((quantizer, levels))

    def ensures(self, model: ir.Model) -> None:
        self.require_lowered(model, Float8Quantizer)

    def _write(self, builder: Builder, x: ir.Value, quantizer: Float8Quantizer) -> ir.Value:
        grid = quantizer.grid
        dtype = grid.element.dtype if grid.element else None
        assert dtype is not None
        is_safe = x.producer() is None or producer(x, "Mul", "Div")
        if not is_safe and not self._writer.fuses_standard_qdq:
            # onnxruntime's optimizer takes any Q for an integer one: it would drop a Relu before
            # it, or fuse a layer into an integer kernel. A Sum of one tensor hides them.
            x = builder.node("Sum", "Sum", [x])
        zero = builder.constant("zero_point", np.zeros((), dtype.numpy()))
        inputs = [x, builder.constant("scale", grid.scale), zero]
        codes = builder.node(
            "QuantizeLinear", "QuantizeLinear", inputs, saturate=int(quantizer.saturates)
        )
        codes.type = zero.type
        scale = (
            inputs[1]
            if grid.level_scale == grid.scale
            else builder.constant("scale", grid.level_scale)
        )
        return builder.node("DequantizeLinear", "DequantizeLinear", [codes, scale, zero])
