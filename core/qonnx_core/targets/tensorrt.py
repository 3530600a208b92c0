"""TensorRT: int8 codes around zero, with constant positive scales, that only Q and DQ touch."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.graph.edits import Builder, constant, first_input, operand, producer
from qonnx_core.lowering.placeholders import ActivationPlaceholder
from qonnx_core.lowering.writer import WrittenQuantizer
from qonnx_core.scheme.decoding import Decoding, Step, evaluate
from qonnx_core.scheme.grid import Grid
from qonnx_core.targets.standard_qdq import StandardQdq
from qonnx_core.targets.target import code_type
from qonnx_core.targets.tensorrt_operators import refused_forms

_NIBBLES = (ir.DataType.UINT4, ir.DataType.INT4)
_FLOAT8 = ir.DataType.FLOAT8E4M3FN
_CODES = (ir.DataType.UINT8, ir.DataType.INT8, *_NIBBLES)


class TensorRt(StandardQdq):
    name = "tensorrt"
    provider = "TensorrtExecutionProvider"
    default_opset = 20
    remedy = "constant scales and at most 8 bits, signed and symmetric"
    needs_symmetric_codes = True
    reads_packed_weights = False
    dequantizes_any_weight = True

    def require_layer(
        self, weight_bits: int, input_bits: int, is_dynamic: bool, has_fixed_range: bool
    ) -> None:
        self._require_eight_bits(max(weight_bits, input_bits))
        if is_dynamic:
            raise self._cannot_have('a dynamic layer. Use the mode "static" or "precise"')
        if has_fixed_range and input_bits == 8:
            raise self._cannot_have(
                "an input_range at 8 bits. Give that input 7, or leave its range to calibration"
            )

    def require_activation(self, description: str, bits: int, signed: bool) -> None:
        if bits > 7 + signed:
            raise QonnxError(
                f"The codes of {description} do not fit int8, as {self.name} needs. Give it 7 "
                "bits, or 8 if it is signed."
            )

    def require_grid(self, name: str, grid: Grid) -> None:
        if grid.block:
            raise self._cannot_have(
                f"weights in groups, as {name} has. Give it one scale for each output channel, "
                "as a rule without group_size does"
            )

    def write_quantizer(
        self,
        builder: Builder,
        x: ir.Value,
        placeholder: ActivationPlaceholder,
        entry: Grid,
        exit: Grid,
    ) -> WrittenQuantizer:
        if (written := super().write_quantizer(builder, x, placeholder, entry, exit)) is None:
            raise self._cannot_express(placeholder, "has more than 8 bits, or more than one scale")
        return written

    def decodes(self, weight: Decoding) -> bool:
        """Only a DQ of FP8, with a scale for the tensor or for each channel."""
        if not isinstance(weight, Step) or weight.op != "DequantizeLinear":
            return False
        is_float8 = evaluate(weight.inputs[0]).dtype == _FLOAT8.numpy()
        return is_float8 and "block_size" not in weight.attributes

    def broken_rules(self, node: ir.Node) -> Iterator[str]:
        yield from refused_forms(node)
        if (dtype := code_type(node)) is not None:
            if dtype not in (ir.DataType.INT8, ir.DataType.INT4, _FLOAT8):
                yield f"its codes are {dtype.name.lower()}"
            yield from _asymmetries(node, dtype)
        elif any(
            value is not None and value.dtype in _CODES and not value.is_graph_input()
            for value in node.inputs
        ):
            yield f"it is a {node.op_type} on codes, which only a DQ may read"

    def _zero_point(self, zero_code: int) -> np.int8:
        return np.int8(0)


def _asymmetries(node: ir.Node, dtype: ir.DataType) -> Iterator[str]:
    scale, zero, x = constant(node.inputs[1]), operand(node, 2), first_input(node)
    if scale is None:
        yield "its scale is computed"
        return
    if not (scale > 0).all():
        yield "its scale is not positive"
    if zero is not None and ((zeros := constant(zero)) is None or zeros.astype(int).any()):
        yield "its zero point is not 0"
    quantize = producer(x, "QuantizeLinear")
    is_weight = constant(x if quantize is None else first_input(quantize)) is not None
    if not is_weight and (scale.size > 1 or dtype in _NIBBLES):
        yield "only weights may have 4 bits, or more than one scale"
    if dtype == ir.DataType.INT8 and node.attributes.get_int("block_size"):
        yield "its 8-bit codes are in blocks"
