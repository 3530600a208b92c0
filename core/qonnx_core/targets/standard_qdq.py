"""The base of the runtimes that know a quantizer only as a Q and a DQ with the same parameters.

Any other rounding, offset or bound is done in float before the pair, whose Q then finds each value
on a level already.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.graph.edits import Builder, first_input
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.layer_edits import float_bias, rewire, safe_weight
from qonnx_core.lowering.placeholders import ActivationPlaceholder, activation_before
from qonnx_core.lowering.weight_store import WeightStore
from qonnx_core.lowering.writer import WrittenQuantizer
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.targets.target import Target


class StandardQdq(Target):
    folds_weights = False
    fuses_standard_qdq = True
    reads_functions = False
    is_optimized_by_onnxruntime = False

    def write_layer(self, layer: FoldedLayer, weight: IntegerWeight, store: WeightStore) -> bool:
        """The runtime finds its own way from a DQ on each side to an integer kernel."""
        source = activation_before(first_input(layer.node))
        if source is None or not source.has_zero_point:
            return False
        rewire(layer, safe_weight(layer, weight, source, store), float_bias(layer))
        return True

    def write_quantizer(
        self,
        builder: Builder,
        x: ir.Value,
        placeholder: ActivationPlaceholder,
        entry: Grid,
        exit: Grid,
    ) -> WrittenQuantizer | None:
        if entry.axis is not None or exit.axis is not None or entry.max_code > 255:
            return None

        def step(op_type: str, *numbers: float | np.ndarray) -> ir.Value:
            operands = [builder.constant(f"{op_type}.number", np.float32(each)) for each in numbers]
            return builder.node(op_type, op_type, [x, *operands])

        scale, zero = (
            exit.level_scale,
            exit.zero_point if placeholder.has_zero_point else -exit.qmin,
        )
        assert zero is not None
        if not 0 <= zero <= 255 or scale <= 0:
            raise self._cannot_express(
                placeholder, "has levels that fall, or that lie far from zero"
            )
        # Counted from the zero point.
        codes = (
            (0, entry.max_code)
            if placeholder.is_repeat
            else placeholder.code_range or (0, entry.max_code)
        )
        low, high = (code - zero for code in codes)
        zero_point = self._zero_point(zero)
        limits = np.iinfo(zero_point.dtype)
        least, most = limits.min - int(zero_point), limits.max - int(zero_point)
        if low < least or high > most:
            raise self._cannot_express(
                placeholder, f"has codes from {low} to {high} around its zero"
            )

        is_plain = entry.rounding is Rounding.HALF_EVEN and not entry.offset
        if not (is_plain and entry.scale == scale and entry.qmin == -zero):
            x = step("Sub", entry.offset) if entry.offset else x
            x = step("Div", entry.scale) if entry.scale != 1 else x
            x = step("Add", 0.5) if entry.rounding is Rounding.HALF_UP else x
            x = step("Round" if entry.rounding is Rounding.HALF_EVEN else "Floor")
            x = step("Sub", entry.qmin + zero) if entry.qmin + zero else x
            x = step("Mul", scale)
        if not placeholder.is_repeat and (low, high) != (least, most):
            x = (
                step("Relu")
                if (low, high) == (0, most)
                else step("Clip", low * scale, high * scale)
            )

        parameters = [builder.constant("scale", scale), builder.constant("zero_point", zero_point)]
        x = quantized = builder.node("QuantizeLinear", "QuantizeLinear", [x, *parameters])
        quantized.type = parameters[1].type
        x = builder.node("DequantizeLinear", "DequantizeLinear", [x, *parameters])
        has_offset = not placeholder.has_zero_point and exit.level_offset
        levels = step("Add", exit.level_offset) if has_offset else x
        return WrittenQuantizer(quantized, levels, int(zero_point) - zero)

    def _zero_point(self, zero_code: int) -> np.integer:
        """What the file stores for the code whose level is zero. Its type is that of the codes."""
        return np.uint8(zero_code)

    def _cannot_express(self, quantizer: ActivationPlaceholder, problem: str) -> QonnxError:
        return QonnxError(
            f"{self.name} has no exact form for the quantizer {quantizer.name}, which {problem}. "
            "Give it one scale and 7 bits, or 8 signed ones, or use "
            f'quantize(..., target="{self.name}").'
        )
