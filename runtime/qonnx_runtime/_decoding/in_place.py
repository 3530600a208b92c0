"""Rewrite a decoder's graph so that attention appends to one buffer, and copies no past."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, is_op, operand, replace
from qonnx_runtime._backends.cpu.rows.layouts import untransposed
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.matching.forms import made_by, next_step
from qonnx_runtime._backends.matching.reasons import noting_reason, present, require
from qonnx_runtime._backends.matching.substitute import add_kernel

CACHE, PAST_LENGTH = "qonnx_cache", "qonnx_past"
# As in custom_ops/cpu/attention/config.h, each with the bytes of a number.
CACHE_TYPES = {"float32": 4, "float16": 2, "int8": 1}
CHUNK_TOKENS = 64
_IN_ORDER, _POSITIONS_FIRST = [0, 1, 2, 3], [0, 2, 1, 3]


@dataclass
class Layout:
    """The buffer is [batch, slots, chunks, chunk_bytes], with a slot for each layer's heads."""

    slots: int = 0
    chunk_bytes: int = 0


def keep_cache_in_place(graph: ir.Graph, links: dict[str, str], cache_type: str) -> Layout:
    """`links` goes from outputs to the inputs that they feed. It drops the pairs that it takes."""
    buffer = ir.val(CACHE, ir.DataType.UINT8, [None] * 4)
    length, layout = ir.val(PAST_LENGTH, ir.DataType.INT64, [1]), Layout()
    for node in graph:
        if made_by(node.outputs[0], "Attention"):
            with noting_reason(node):
                _Layer(node, links).write(buffer, length, layout, cache_type)
    if layout.slots:
        graph.inputs.extend([buffer, length])
    return layout


@dataclass
class _Rows:
    """A tensor that is `x` in the order `axes`, after any rotary positions `angles`."""

    x: ir.Value
    axes: list[int]
    angles: tuple[ir.Value, ...] = ()

    @classmethod
    def behind(cls, x: ir.Value, axes: list[int]) -> tuple["_Rows", "_Rows"]:
        """As it is, and before its rotary positions."""
        plain = cls(*untransposed(x, axes))
        if (rotary := made_by(plain.x, "Rotary")) is None or plain.axes[3] != 3:
            return plain, plain
        (x, axes), *angles = (
            untransposed(each, plain.axes) for each in filter(None, rotary.inputs)
        )
        depth = (sizes_of(x) or (0,))[-1]
        shapes = [(sizes_of(each) or ())[1::2] for each, order in angles if order == _IN_ORDER]
        is_usual = shapes == [(1, depth)] * 2
        return plain, cls(x, axes, tuple(each for each, _ in angles)) if is_usual else plain

    def positions_first(self, builder: Builder) -> ir.Value:
        """As [batch, positions, heads, depth], with the last two merged if they were before."""
        if (order := [self.axes[axis] for axis in _POSITIONS_FIRST]) != _IN_ORDER:
            return builder.op("Transpose", self.x, perm=order)
        split = made_by(self.x, "Reshape")
        return first_input(split) if split and _keeps_rows(split) else self.x


def _keeps_rows(reshape: ir.Node) -> bool:
    before, after = (sizes_of(x) or () for x in (reshape.inputs[0], reshape.outputs[0]))
    return {len(before), len(after)} == {3, 4} and before[:2] == after[:2]


class _Layer:
    def __init__(self, node: ir.Node, links: dict[str, str]) -> None:
        self._node, self._links = node, links
        self._joins = [self._join(place, role) for place, role in ((1, "k"), (2, "v"))]
        # Each is [batch, heads, past, depth].
        shapes = [list(first_input(join).shape or ()) for join in self._joins]
        sizes = [n for shape in shapes for n in shape[1::2] if isinstance(n, int)]
        require(len(sizes) == 4 and sizes[0] == sizes[2], "its heads or its depth vary")
        self._heads, self._depth, _, self._value_depth = sizes
        self._repeats = node.attributes["repeats"].as_int()
        if self._heads == self._repeats == 1:
            # One head of keys broadcasts to all those of the queries.
            count = (sizes_of(node.inputs[0]) or ())[self._axes("q")[1]]
            require(isinstance(count, int), "its heads vary")
            self._repeats = int(count)

    def _axes(self, role: str) -> list[int]:
        return list(self._node.attributes[f"{role}_axes"].as_ints())

    def _join(self, place: int, role: str) -> ir.Node:
        whole = present(self._node.inputs[place], "it has no keys")
        join = present(made_by(whole, "Concat"), "it reads no cache")
        past, is_along_tokens = first_input(join), join.attributes.get_int("axis") in (2, -2)
        require(self._axes(role) == _IN_ORDER and is_along_tokens, "its cache has another layout")
        require(len(join.inputs) == 2 and self._links.get(str(whole.name)) == past.name, "no cache")
        others = [reader for reader in past.consumers() if reader is not join]
        is_private = all(is_op(each, "Shape") and each.graph is join.graph for each in others)
        require(is_private and len(whole.uses()) == 1, "its cache is read elsewhere")
        return join

    def write(self, buffer: ir.Value, length: ir.Value, layout: Layout, cache_type: str) -> None:
        node, (keys, values) = self._node, (present(join.inputs[1], "") for join in self._joins)
        builder = Builder(node, str(node.name))
        q, turned_q = _Rows.behind(first_input(node), self._axes("q"))
        k, turned_k = _Rows.behind(keys, _IN_ORDER)
        if turned_q.angles == turned_k.angles:
            q, k = turned_q, turned_k
        v = _Rows(*untransposed(values, _IN_ORDER))
        inputs = [*(each.positions_first(builder) for each in (q, k, v)), buffer, length]
        masks = [operand(node, index) for index in (3, 4, 5)]
        attributes = {
            **{name: node.attributes[name] for name in ("scale", "nan_to_zero")},
            **{"heads": self._heads, "repeats": self._repeats, "slot": layout.slots},
            **{"depth": self._depth, "value_depth": self._value_depth},
            "cache_type": list(CACHE_TYPES).index(cache_type),
        }
        (merged,) = add_kernel(node, "CachedAttention", [*inputs, *masks, *q.angles], attributes)

        graph, pasts = node.graph, [first_input(join) for join in self._joins]
        assert graph is not None
        for join, past in zip(self._joins, pasts, strict=True):
            graph.outputs.remove(join.outputs[0])
            del self._links[str(join.outputs[0].name)]
            _answer_shapes(past, buffer, length)
        self._replace_result(merged, builder)
        for past in pasts:
            graph.inputs.remove(past)
        numbers = self._depth + self._value_depth + -self._value_depth % 16
        chunk_bytes = CHUNK_TOKENS * (numbers * CACHE_TYPES[cache_type] + 8)
        layout.slots += self._heads
        layout.chunk_bytes = max(layout.chunk_bytes, chunk_bytes)

    def _replace_result(self, merged: ir.Value, builder: Builder) -> None:
        """`merged` is [batch, positions, heads * depth]."""
        y, axes = self._node.outputs[0], self._axes("y")
        after = next_step(y, "Reshape")
        if axes == _POSITIONS_FIRST and after is not None and _keeps_rows(after):
            replace(after.outputs[0], merged)
            return
        split = builder.op("Reshape", merged, [0, 0, -1, self._value_depth])
        order = [_POSITIONS_FIRST[axis] for axis in np.argsort(axes)]
        replace(y, builder.op("Transpose", split, perm=order))


def _answer_shapes(past: ir.Value, buffer: ir.Value, length: ir.Value) -> None:
    assert past.shape is not None
    heads, depth = ([int(past.shape[axis])] for axis in (1, 3))  # type: ignore[arg-type]
    for reader in [each for each in past.consumers() if is_op(each, "Shape")]:
        op, get = Builder(reader, str(reader.name)).op, reader.attributes.get_int
        sizes = op("Concat", op("Gather", op("Shape", buffer), [0]), heads, length, depth, axis=0)
        replace(reader.outputs[0], op("Slice", sizes, [get("start", 0)], [get("end", 4)]))
