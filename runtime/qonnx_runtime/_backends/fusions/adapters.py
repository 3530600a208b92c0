"""Fit our kernels, which take uint8 with the channels last, to int8 codes and to planes.

int8 is uint8 with the top bit flipped, which is a table. Between two kernels, the tables and the
Transposes cancel later.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, replace
from qonnx_runtime._backends.layers.codes import INT8, UINT8, CodeGrid
from qonnx_runtime._backends.layers.windows import to_first, to_last
from qonnx_runtime._backends.matching.forms import made_by, maker
from qonnx_runtime._backends.matching.substitute import IDENTITY, Attributes, add_kernel, name_of


def substitute_on_codes(
    node: ir.Node,
    result: ir.Value,
    kernel: str,
    operands: Sequence[ir.Value],
    constants: Sequence[np.ndarray],
    attributes: Attributes,
    planes_rank: int = 0,
) -> None:
    """The kernel is named after `node`. With `planes_rank`, the graph has the channels first."""
    anchor, is_signed = maker(result), result.dtype == INT8
    operands = [_flipped(anchor, x) if x.dtype == INT8 else x for x in operands]
    if planes_rank:
        operands = [transposed(anchor, x, to_last(planes_rank)) for x in operands]
    (y,) = add_kernel(anchor, kernel, [*operands, *constants], attributes, name_of(node))
    y.type, y.shape = ir.TensorType(UINT8) if is_signed else result.type, result.shape
    if planes_rank:
        y.shape = reordered(result.shape, to_last(planes_rank))
        y = transposed(anchor, y, to_first(planes_rank))
    replace(result, _flipped(anchor, y) if is_signed else y)


def reordered(shape: ir.Shape | None, order: Sequence[int]) -> ir.Shape | None:
    return ir.Shape([shape[axis] for axis in order]) if shape and len(shape) == len(order) else None


def transposed(anchor: ir.Node, x: ir.Value, order: Sequence[int]) -> ir.Value:
    y = Builder(anchor, name_of(anchor)).node("Transpose", "Transpose", [x], perm=list(order))
    y.type, y.shape = x.type, reordered(x.shape, order)
    return y


def looked_up(anchor: ir.Node, x: ir.Value, table: np.ndarray) -> ir.Value:
    if (array := constant(x)) is not None:
        return Builder(anchor, name_of(anchor)).constant("codes", table[array.view(np.uint8)])
    (y,) = add_kernel(anchor, "Table", [x, table])
    y.type, y.shape = ir.TensorType(ir.DataType.from_numpy(table.dtype)), x.shape
    return y


def requantized(anchor: ir.Node, x: ir.Value, source: CodeGrid, target: CodeGrid) -> ir.Value:
    table = target.codes(source.levels(IDENTITY.view(source.dtype.numpy())))
    return x if source == target else looked_up(anchor, x, table)


def _flipped(anchor: ir.Node, x: ir.Value) -> ir.Value:
    # A stem may yet read the planes itself, if nothing stands between it and their Transpose.
    move = made_by(x, "Transpose") if x.dtype == INT8 else None
    if move is not None and (order := move.attributes.get_ints("perm")):
        return transposed(anchor, _flipped(anchor, first_input(move)), order)
    return looked_up(anchor, x, (IDENTITY ^ 128).view(np.uint8 if x.dtype == INT8 else np.int8))
