"""Let a convolution apply the function after it, although that has constants for each channel.

That is what a range for each channel leaves around a hard swish, a SiLU or a gate. As for a single
table, the entries come from running the replaced nodes on every code.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, replace
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.codes import Codes, grid_of
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.forms import matches, next_step
from qonnx_runtime._backends.matching.probe import Probe
from qonnx_runtime._backends.matching.substitute import IDENTITY, set_constant

# The kernels' ChannelTable. Its last four fields are hints, which only make it quicker.
_ROW = np.dtype(
    [("codes", "u1", 256), ("slope", "f4"), ("gain", "f4"), ("x_zero", "u1"), ("y_zero", "u1")]
)


class _Function(NamedTuple):
    layer: ir.Node
    # In order. They start with a DQ, and end with a Q.
    nodes: list[ir.Node]
    channels: int


def channel_tables(graph: ir.Graph, _: Backend) -> None:
    order = {node: index for index, node in enumerate(graph)}
    functions = [found for node in order if (found := _function_after(node, order))]
    for function, codes in _tabulate(graph, functions) if functions else ():
        # Such as a Clip to fewer codes.
        rest = Chain(function.nodes[-1].outputs[0])
        rows = _with_hints(function, rest.take_table()[codes])
        set_constant(function.layer, 4, rows.view(np.uint8).reshape(function.channels, -1))
        replace(rest.value, function.layer.outputs[0])


def _function_after(layer: ir.Node, order: dict[ir.Node, int]) -> _Function | None:
    if not matches(layer, "IntegerConv") or (weights := constant(layer.inputs[1])) is None:
        return None
    codes, table = layer.outputs[0], constant(layer.inputs[4])
    if codes.is_graph_output() or table is None or not np.array_equal(table, IDENTITY):
        return None
    nodes, made, pending, is_by_channel = list[ir.Node](), {codes}, {*codes.consumers()}, False
    while pending and pending <= order.keys():
        pending.remove(node := min(pending, key=order.__getitem__))
        arrays = [constant(value) for value in node.inputs if value and value not in made]
        sizes = {_size_along_channels(array, weights.ndim) for array in arrays}
        is_pair = grid_of(node) is not None
        if not _is_pointwise(node, is_pair) or not sizes <= {1, 1 if is_pair else len(weights)}:
            return None
        if (codes in node.inputs) != (node.op_type == "DequantizeLinear"):
            return None
        nodes.append(node)
        is_by_channel |= len(weights) > 1 and len(weights) in sizes
        made.add(result := node.outputs[0])
        if node.op_type == "QuantizeLinear":
            return _Function(layer, nodes, len(weights)) if not pending and is_by_channel else None
        if result.is_graph_output() or result.dtype != ir.DataType.FLOAT:
            return None
        pending.update(result.consumers())
    return None


def _is_pointwise(node: ir.Node, is_pair: bool) -> bool:
    if node.op_type.endswith("uantizeLinear"):
        return is_pair
    return has_trait(node, Trait.POINTWISE) or matches(node, "HardSwish", "HardSigmoid")


def _size_along_channels(array: np.ndarray | None, rank: int) -> int:
    """0 unless it is a constant that varies along the last axis alone."""
    if array is None or array.ndim > rank or array.size != (1, *array.shape)[-1]:
        return 0
    return array.size


def _tabulate(graph: ir.Graph, functions: list[_Function]) -> list[tuple[_Function, np.ndarray]]:
    """Each function whose codes do not depend on their place, with them as [channels, 256]."""
    probe, results = Probe(graph.opset_imports), []
    for index, function in enumerate(functions):
        copies: dict[ir.Value | None, ir.Value] = {}
        copies[function.layer.outputs[0]] = probe.input(f"x{index}", ir.DataType.UINT8)
        for node in function.nodes:
            copies[node.outputs[0]] = probe.copy(node, [copies.get(x) for x in node.inputs])
        results.append((copies[function.nodes[-1].outputs[0]], ir.DataType.UINT8))
    session = probe.open(results)

    def run(codes: np.ndarray) -> list[np.ndarray]:
        feeds = {f"x{i}": codes[:, None].repeat(x.channels, 1) for i, x in enumerate(functions)}
        return session.run(None, feeds)

    # A vectorized function can round otherwise in its scalar tail, which these rows move.
    found = zip(functions, run(IDENTITY), run(IDENTITY[:0:-1]), strict=True)
    return [(function, y.T) for function, y, other in found if np.array_equal(y[:0:-1], other)]


def _with_hints(function: _Function, codes: np.ndarray) -> np.ndarray:
    first, last, rows = function.nodes[0], function.nodes[-1], np.zeros(function.channels, _ROW)
    x, y = (Codes.of(node).grid() for node in (first, last))
    rows["codes"], rows["x_zero"], rows["y_zero"] = codes, x.zero, y.zero
    before, after = next_step(first.outputs[0]), first_input(last).producer()
    with np.errstate(all="ignore"):
        rows["slope"] = _factors(before) * x.scale
        rows["gain"] = (_factors(after) if after is not before else 1) / np.float64(y.scale)
    return rows


def _factors(node: ir.Node | None) -> np.ndarray:
    """What it multiplies by, if it is a product or a quotient with a constant."""
    if not matches(node, "Mul", "Div") or (array := constant(node.inputs[1])) is None:
        return np.ones(1)
    return array.ravel().astype(np.float64) ** (1 if node.op_type == "Mul" else -1)
