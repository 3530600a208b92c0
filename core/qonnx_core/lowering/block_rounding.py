"""`scheme/blocks.py` in standard operators."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, producer
from qonnx_core.scheme.blocks import LARGEST_CODE, SMALLEST_PEAK

_FIRST_OPSET_WITH_EMPTY_SHAPES = 14


def write_block_rounding(
    builder: Builder,
    x: ir.Value,
    width: int,
    block: int,
    opset: int,
    is_rounded_again: bool = False,
) -> tuple[ir.Value, ir.Value]:
    """The int8 codes as [blocks, block], and their levels. `x` has rows of `width` values.

    With `is_rounded_again`, the levels are `x` itself wherever the codes are those of `x`. So the
    check can feed other codes to a MatMulNBits, which keeps its own bits on its own codes.
    """
    op = builder.op
    missing, largest = -width % block, np.float32(LARGEST_CODE)
    rows = op("Pad", op("Flatten", x, axis=-1), [0, 0, 0, missing]) if missing else x
    blocks = op("Reshape", rows, [-1, block])
    # ReduceMax takes its axes in another way from opset 18 on, and a pool does not.
    peaks = op("GlobalMaxPool", op("Reshape", op("Abs", blocks), [1, -1, block]))
    peaks = op("Max", op("Reshape", peaks, [-1, 1]), np.float32(SMALLEST_PEAK))
    steps = op("Round", op("Mul", blocks, op("Div", largest, peaks)))
    codes = builder.node("codes", "Cast", [steps], to=ir.DataType.INT8)
    codes.type = ir.TensorType(ir.DataType.INT8)
    whole = op("Cast", codes, to=ir.DataType.FLOAT)
    levels = op("Mul", whole, op("Div", peaks, largest))
    if is_rounded_again:
        levels = op("Where", op("Equal", whole, steps), blocks, levels)
    return codes, from_blocks(builder, levels, op("Shape", x), width, block, opset)


def steps_behind(codes: ir.Value) -> ir.Value:
    """What was rounded to give them."""
    for op_type in ("Cast", "Round"):
        node = producer(codes, op_type)
        assert node is not None
        codes = first_input(node)
    return codes


def from_blocks(
    builder: Builder, blocks: ir.Value, shape: ir.Value, width: int, block: int, opset: int
) -> ir.Value:
    """From [blocks, block] to `shape`, without what fills each row's last block."""
    if missing := -width % block:
        rows = builder.op("Reshape", blocks, [-1, width + missing])
        blocks = builder.op("Slice", rows, [0], [width], [1])
    allows_zero = 1 if opset >= _FIRST_OPSET_WITH_EMPTY_SHAPES else None
    return builder.op("Reshape", blocks, shape, allowzero=allows_zero)
