"""Say again which grid a layer's input is on, where a file moves or joins dequantized values.

NNCF puts its Q and DQ before a Concat or a MaxPool, and none after. Another pair changes no value,
and lets the move and the layer run on codes.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, is_op, operand, producer
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_runtime._backends.layers.codes import LARGEST_SCALE, LEAST_SCALE
from qonnx_runtime._backends.matching.forms import maker

_MOVES = "Concat", "MaxPool", "Reshape", "Transpose", "Split", "Slice", "Flatten"


class _Grid(NamedTuple):
    scale: float
    zero: int
    dtype: np.dtype


def repeat_grids(graph: ir.Graph) -> bool:
    """Whether it added any."""
    grids: dict[ir.Value | None, _Grid] = {}
    for node in graph:
        if is_op(node, "DequantizeLinear") and (grid := _grid_of(node)):
            grids[node.outputs[0]] = grid
        elif is_op(node, *_MOVES) and len(own := {grids.get(x) for x in _sources(node)}) == 1:
            results = node.outputs if node.op_type == "Split" else node.outputs[:1]
            grids |= {y: grid for y in results for grid in own if grid}
    layers = (node for node in graph if is_op(node, *FLOAT_LAYERS))
    pending = [node.inputs[0] for node in layers if producer(node.inputs[1], "DequantizeLinear")]
    is_changed = False
    while pending:
        if (move := producer(y := pending.pop(), *_MOVES)) and y and (grid := grids.pop(y, None)):
            pending += _sources(move)
            _add_pair(y, move, grid)
            is_changed = True
    return is_changed


def _sources(node: ir.Node) -> list[ir.Value | None]:
    return list(node.inputs if node.op_type == "Concat" else node.inputs[:1])


def _grid_of(node: ir.Node) -> _Grid | None:
    scale, zero = constant(operand(node, 1)), constant(operand(node, 2))
    if scale is None or zero is None or scale.size != 1 or node.attributes.keys() - {"axis"}:
        return None
    is_plain = scale.dtype == np.float32 and zero.dtype in (np.uint8, np.int8)
    fits = is_plain and LEAST_SCALE < scale.item() < LARGEST_SCALE
    return _Grid(scale.item(), zero.item(), zero.dtype) if fits else None


def _add_pair(y: ir.Value, move: ir.Node, grid: _Grid) -> None:
    uses, builder, real, last = list(y.uses()), Builder(move, f"{y.name}.again"), y, move
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        real = builder.op(op_type, real, np.float32(grid.scale), np.array(grid.zero, grid.dtype))
        last.append(maker(real))
        last = maker(real)
    for node, place in uses:
        node.replace_input_with(place, real)
