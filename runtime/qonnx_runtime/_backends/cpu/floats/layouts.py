"""Keep the channels last across the float steps between integer layers.

A layer with a float result gives planes, as ONNX has it, and the next one wants pixels again. So
neighbouring nodes that work in either layout change it together, if that spares Transposes.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    only_use,
    remove_if_unused,
    replace,
)
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.floats.reductions import REDUCTIONS, reduced_axes
from qonnx_runtime._backends.fusions.adapters import reordered, transposed
from qonnx_runtime._backends.fusions.convolutions import THIN
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.layers.codes import INT8, UINT8, UINT16, grid_of
from qonnx_runtime._backends.layers.windows import to_first, to_last, transposed_from
from qonnx_runtime._backends.matching.forms import maker, matches
from qonnx_runtime._backends.matching.substitute import name_of, set_constant

_ARITHMETIC = "Add", "Sub", "Mul", "Div"
# Each result has the same bits wherever it stands.
_EXACT = (
    *(*_ARITHMETIC, "Relu", "Clip", "LeakyRelu", "HardSwish", "HardSigmoid", "Table"),
    *("DynamicQuantizeLinear", "Concat"),
)
_OF_CODES = "IntegerAdd", "IntegerMul"
_CURVES = "onnx.HardSigmoid", "Sigmoid", "QuickGelu", "Gelu", "Sqrt"
_CLOSE = *REDUCTIONS, *_OF_CODES, *_CURVES, "GroupMoments"
_CONVOLUTIONS = "IntegerConv", "IntegerConvToFloat", "IntegerConvToFloatPixels", "DynamicConv"
# What a kernel that takes either layout loses by planes, against the 1 of a Transpose.
_BY_A_KERNEL = 0.3


def keep_channels_last(graph: ir.Graph, backend: Backend) -> None:
    order = {node: index for index, node in enumerate(graph)}
    free = {node for node in order if _takes_any_layout(node, backend)}
    for node in order:
        if node in free:
            region = _Region(sorted(_take_neighbours(node, free), key=order.__getitem__))
            if region.gain() > 0:
                region.flip()
    for node in list(graph):
        if node.graph is not None:
            _join_transpose(node)


def _rank(x: ir.Value | None) -> int:
    return len(sizes_of(x) or ())


def _data(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs that have a layout, with their places."""
    takes_two = node.op_type in (*_ARITHMETIC, *_OF_CODES)
    inputs = node.inputs if node.op_type == "Concat" else node.inputs[: 1 + takes_two]
    return [(place, x) for place, x in enumerate(inputs) if x and sizes_of(x) not in ((), (1,))]


def _results(node: ir.Node) -> list[ir.Value]:
    return list(node.outputs[:1] if node.op_type == "DynamicQuantizeLinear" else node.outputs)


def _takes_any_layout(node: ir.Node, backend: Backend) -> bool:
    has_one_grid = grid_of(node, UINT8, INT8, UINT16) is not None
    if not (has_one_grid or matches(node, *_EXACT, *() if backend.same_bits else _CLOSE)):
        return False
    keeps_axes = node.attributes.get_int("keepdims", 1)
    if node.op_type in REDUCTIONS and not (keeps_axes and reduced_axes(node)):
        return False
    rank = _rank(node.outputs[0])
    fits = all(_rank(x) == rank or constant(x) is not None for _, x in _data(node))
    return rank in (3, 4, 5) and fits and not any(y.is_graph_output() for y in node.outputs)


def _take_neighbours(first: ir.Node, free: set[ir.Node]) -> Iterator[ir.Node]:
    pending = [first]
    free.remove(first)
    while pending:
        yield (node := pending.pop())
        values = [*(x for _, x in _data(node) if constant(x) is None), *_results(node)]
        for x in values:
            near = {each for each, place in x.uses() if each in free and (place, x) in _data(each)}
            near |= {each for each in [x.producer()] if each in free and x in _results(each)}
            free.difference_update(near)
            pending += near


class _Region:
    def __init__(self, nodes: list[ir.Node]) -> None:
        self._nodes, self._rank = nodes, _rank(nodes[0].outputs[0])
        self._made = [y for node in nodes for y in _results(node)]
        self._reads = {(node, place): x for node in nodes for place, x in _data(node)}
        made = set(self._made)
        self._given = list(dict.fromkeys(x for x in self._reads.values() if x not in made))

    def gain(self) -> float:
        given = (x for x in self._given if constant(x) is None and not _is_one_pixel(x))
        made = (y for y in self._made if not _is_one_pixel(y))
        return sum(map(self._gain_before, given)) + sum(map(self._gain_after, made))

    def _others(self, x: ir.Value) -> list[tuple[ir.Node, int]]:
        return [(node, place) for node, place in x.uses() if (node, place) not in self._reads]

    def _gain_before(self, x: ir.Value) -> float:
        is_shared = x.is_graph_output() or bool(self._others(x))
        if transposed_from(x, to_first(self._rank)):
            return 0 if is_shared else 1
        return _BY_A_KERNEL if _can_give_pixels(x.producer()) and not is_shared else -1

    def _gain_after(self, y: ir.Value) -> float:
        readers = [node for node, place in self._others(y) if place or not _can_take_pixels(node)]
        moves = [node for node in readers if transposed_from(node.outputs[0], to_last(self._rank))]
        kernels = len(self._others(y)) - len(readers)
        return kernels * _BY_A_KERNEL + len(moves) - (len(moves) < len(readers))

    def flip(self) -> None:
        """It leaves a Transpose at each of its ends."""
        last, first = to_last(self._rank), to_first(self._rank)
        given, pixels = set(self._given), dict[ir.Value, ir.Value]()
        for (node, place), x in self._reads.items():
            if x in given:
                pixels[x] = pixels.get(x) or self._as_pixels(x, node)
                node.replace_input_with(place, pixels[x])
        for node in self._nodes:
            _renumber_axes(node, last)
        for y in self._made:
            others, y.shape = self._others(y), reordered(y.shape, last)
            if others:
                planes = transposed(maker(y), y, first)
                maker(y).append(maker(planes))
            for node, place in others:
                node.replace_input_with(place, planes)

    def _as_pixels(self, x: ir.Value, reader: ir.Node) -> ir.Value:
        if (array := constant(x)) is None:
            return transposed(reader, x, to_last(self._rank))
        array = array.reshape((1,) * (self._rank - array.ndim) + array.shape)
        return Builder(reader, name_of(reader)).constant("pixels", np.moveaxis(array, 1, -1))


def _is_one_pixel(x: ir.Value) -> bool:
    return set((sizes_of(x) or ())[2:]) == {1}


def _renumber_axes(node: ir.Node, order: list[int]) -> None:
    if node.op_type == "GroupMoments":
        _set(node, "channels_last", not node.attributes.get_int("channels_last"))
    elif node.op_type == "Concat":
        _set(node, "axis", order.index(node.attributes.get_int("axis", 0) % len(order)))
    elif node.op_type in REDUCTIONS:
        axes = sorted(map(order.index, reduced_axes(node)))
        if "axes" in node.attributes:
            node.attributes.add(ir.AttrInt64s("axes", axes))
        else:
            set_constant(node, 1, np.array(axes, np.int64))


def _set(node: ir.Node, name: str, number: int) -> None:
    node.attributes.add(ir.AttrInt64(name, int(number)))


def _can_give_pixels(node: ir.Node | None) -> bool:
    is_kernel = matches(node, "IntegerConvToFloat", "DynamicConv", "ReorderOutput")
    return is_kernel and node is not None and not {"channels_last", "gives_pixels"} & _flags(node)


def _can_take_pixels(node: ir.Node) -> bool:
    if matches(node, "ReorderInput"):
        return "channels_last" not in _flags(node)
    if not matches(node, *_CONVOLUTIONS) or (weights := constant(node.inputs[1])) is None:
        return False
    is_thin = node.attributes.get_int("group") == 1 and weights.shape[1] < THIN
    return "channels_first" in _flags(node) and not is_thin


def _flags(node: ir.Node) -> set[str]:
    names = "channels_first", "channels_last", "gives_pixels"
    return {name for name in names if node.attributes.get_int(name)}


def _join_transpose(node: ir.Node) -> None:
    """Let it undo the Transpose before it, or let a kernel that takes either layout do so."""
    x = node.inputs[0] if node.inputs else None
    if x is None or not (rank := _rank(x)):
        return
    pixels = transposed_from(x, to_first(rank))
    if pixels is not None and _can_take_pixels(node):
        node.replace_input_with(0, pixels)
        is_ours = node.op_type != "ReorderInput"
        _set(node, "channels_first" if is_ours else "channels_last", not is_ours)
        remove_if_unused(maker(x))
    elif transposed_from(y := node.outputs[0], to_last(rank)) and not y.is_graph_output():
        if pixels is not None:
            replace(y, pixels)
        elif only_use(x) and _can_give_pixels(source := x.producer()):
            assert source is not None
            if source.op_type == "IntegerConvToFloat":
                source.op_type = "IntegerConvToFloatPixels"
            else:
                is_ours = source.op_type == "DynamicConv"
                _set(source, "gives_pixels" if is_ours else "channels_last", True)
            replace(y, first_input(node))
