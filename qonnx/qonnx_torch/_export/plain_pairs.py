"""Write a quantizer for a runtime that knows one only by a Q and a DQ with the same parameters.

Any other rounding, offset or bound is done in float before the pair, whose Q then finds each value
on a level already.
"""

import numpy as np
import onnx_ir as ir

from qonnx_runtime import QonnxError
from qonnx_runtime._graph import Builder
from qonnx_runtime._grid import Grid, Rounding
from qonnx_runtime._targets import Target
from qonnx_torch._export.marks import Activation


def cannot_express(target: Target, mark: Activation, problem: str) -> QonnxError:
    return QonnxError(
        f"{target.name} has no exact form for the quantizer {mark.name}, which {problem}. Give it "
        f'one scale and 7 bits, or 8 signed ones, or use quantize(..., target="{target.name}").'
    )


def require_whole_zero(target: Target, name: str, grid: Grid) -> None:
    if target.rounds_offsets and grid.zero_codes is None:
        raise QonnxError(
            f"{target.name} would shift the levels of {name} until zero is one of them, and give "
            "other results. Make its lower bound 0, or a whole number of steps from 0."
        )


def write_plain_pair(
    builder: Builder, x: ir.Value, mark: Activation, entry: Grid, exit: Grid, target: Target
) -> tuple[ir.Value, ir.Value]:
    """The codes and the levels, for grids with one scale and at most 8 bits."""

    def step(op_type: str, *numbers: float | np.ndarray) -> ir.Value:
        operands = [builder.constant(f"{op_type}.number", np.float32(each)) for each in numbers]
        return builder.node(op_type, op_type, [x, *operands])

    scale, zero = exit.level_scale, exit.zero_point if mark.has_zero_point else -exit.qmin
    assert zero is not None
    if not 0 <= zero <= 255 or scale <= 0:
        raise cannot_express(target, mark, "has levels that fall, or that lie far from zero")
    # Counted from the zero point.
    codes = (0, entry.top) if mark.is_repeat else mark.code_range or (0, entry.top)
    low, high = (code - zero for code in codes)
    least, most = (-128, 127) if target.symmetric else (-zero, 255 - zero)
    if low < least or high > most:
        raise cannot_express(target, mark, f"has codes from {low} to {high} around its zero")

    is_plain = entry.rounding is Rounding.HALF_EVEN and not entry.offset
    if not (is_plain and entry.scale == scale and entry.qmin == -zero):
        x = step("Sub", entry.offset) if entry.offset else x
        x = step("Div", entry.scale) if entry.scale != 1 else x
        x = step("Add", 0.5) if entry.rounding is Rounding.HALF_UP else x
        x = step("Round" if entry.rounding is Rounding.HALF_EVEN else "Floor")
        x = step("Sub", entry.qmin + zero) if entry.qmin + zero else x
        x = step("Mul", scale)
    if not mark.is_repeat and (low, high) != (least, most):
        x = step("Relu") if (low, high) == (0, most) else step("Clip", low * scale, high * scale)

    mark.shift = -zero if target.symmetric else 0
    zero_point = np.int8(0) if target.symmetric else np.uint8(zero)
    parameters = [builder.constant("scale", scale), builder.constant("zero_point", zero_point)]
    x = quantized = builder.node("QuantizeLinear", "QuantizeLinear", [x, *parameters])
    quantized.type = parameters[1].type
    x = builder.node("DequantizeLinear", "DequantizeLinear", [x, *parameters])
    has_offset = not mark.has_zero_point and exit.level_offset
    return quantized, step("Add", exit.level_offset) if has_offset else x
