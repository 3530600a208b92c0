"""Declare the nodes that a fusion replaces.

    Op("Div", Op("Add", "x", Const("shift")), 6.0)

A string names any value, which has to be the same wherever the name stands. A number stands for a
constant that holds it. Sums and products match in either order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, only_use, operand
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.inference.sizes import may_be_one, sizes_of
from qonnx_runtime._backends.matching.forms import made_by, maker
from qonnx_runtime._backends.matching.reasons import Declined, noting_reason

Step = Callable[[ir.Graph, Backend], None]
_Pattern: TypeAlias = "Op | Const | str | float"
_Bound = dict[str, ir.Value]
_COMMUTING = ("Add", "Mul", "IntegerAdd", "IntegerMul")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow")


@dataclass(frozen=True)
class Const:
    """Any constant. In arithmetic it has to be float32, and must not widen the other operand."""

    name: str


@dataclass(frozen=True)
class Match:
    result: ir.Value
    values: _Bound

    def __getitem__(self, name: str) -> ir.Value:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    @property
    def node(self) -> ir.Node:
        """The last one."""
        return maker(self.result)

    def array(self, name: str, default: float = 0) -> np.ndarray:
        """The default is for a step that is left out."""
        array = constant(self.values.get(name))
        return np.array(default, np.float32) if array is None else array


class Op:
    """The result of one of `op_types`, whose first inputs match `inputs`.

    An `optional` one may be missing, with its first input in its place. One that is used `once`
    has no other reader. `attributes` are values that the node has to have.
    """

    def __init__(
        self,
        op_types: str,
        *inputs: _Pattern,
        name: str = "",
        optional: bool = False,
        once: bool = False,
        **attributes: int | Sequence[int],
    ) -> None:
        self.op_types, self._inputs, self._attributes = op_types.split(), inputs, attributes
        self._name, self._is_optional, self._is_used_once = name, optional, once

    def match(self, value: ir.Value | None) -> Match | None:
        return next(self.matches(value), None)

    def matches(self, value: ir.Value | None) -> Iterator[Match]:
        if value is not None:
            yield from (Match(value, bound) for bound in self._bindings(value, {}))

    def _bindings(self, value: ir.Value, bound: _Bound) -> Iterator[_Bound]:
        if (node := made_by(value, *self.op_types)) is not None and self._suits(node, value):
            given = [operand(node, place) for place in range(len(self._inputs))]
            orders = [given]
            if node.op_type in _COMMUTING and len(given) > 1:
                orders.append([given[1], given[0], *given[2:]])
            for named in _bindings(self._name, value, bound) if self._name else [bound]:
                for values in orders:
                    if node.op_type not in _BROADCASTING or self._are_plain(values):
                        yield from _all_bindings(self._inputs, values, named)
        if self._is_optional:
            yield from _bindings(self._inputs[0], value, bound)

    def _suits(self, node: ir.Node, value: ir.Value) -> bool:
        if self._is_used_once and only_use(value) is None:
            return False
        return all(
            name in node.attributes and np.array_equal(node.attributes[name].value, wanted)
            for name, wanted in self._attributes.items()
        )

    def _are_plain(self, values: Sequence[ir.Value | None]) -> bool:
        for pattern, value, other in zip(self._inputs, values, values[::-1], strict=True):
            if isinstance(pattern, Op | str):
                continue
            if (array := constant(value)) is None or not keeps_shape(array, other):
                return False
            if array.dtype != np.float32 and not isinstance(pattern, int):
                return False
        return True


def _all_bindings(
    patterns: Sequence[_Pattern], values: Sequence[ir.Value | None], bound: _Bound
) -> Iterator[_Bound]:
    if not patterns:
        yield bound
    elif values[0] is not None:
        for more in _bindings(patterns[0], values[0], bound):
            yield from _all_bindings(patterns[1:], values[1:], more)


def _bindings(pattern: _Pattern, value: ir.Value, bound: _Bound) -> Iterator[_Bound]:
    if isinstance(pattern, Op):
        yield from pattern._bindings(value, bound)
    elif isinstance(pattern, str):
        if _are_same(bound.get(pattern, value), value):
            yield {pattern: value} | bound
    elif (array := constant(value)) is not None:
        if isinstance(pattern, Const):
            yield bound | {pattern.name: value}
        elif (array == pattern).all():
            yield bound


def _are_same(a: ir.Value, b: ir.Value) -> bool:
    """onnxruntime gives each reader of a DQ a copy of its own."""
    first, second = (None if a is b else made_by(x, "DequantizeLinear") for x in (a, b))
    if first is None or second is None:
        return a is b
    return first.inputs == second.inputs and dict(first.attributes) == dict(second.attributes)


def keeps_shape(array: np.ndarray, x: ir.Value | None) -> bool:
    """Whether broadcasting `array` against `x` is sure to leave the shape of `x` as it is."""
    if array.ndim == 0:
        return True
    if (sizes := sizes_of(x)) is None or array.ndim > len(sizes):
        return False
    pairs = zip(reversed(array.shape), reversed(sizes), strict=False)
    return all(own == 1 or not may_be_one(size) for own, size in pairs)


def fusion(
    pattern: Op, kernel: str = "", explains: bool = True
) -> Callable[[Callable[[Match, Backend], None]], Step]:
    """Make a step of a function that replaces one match, or declines it with a reason.

    A backend that lacks `kernel` skips the step. Unless it `explains`, its reasons are not kept:
    they would not say why a node is not on our kernels.
    """

    def declare(replace: Callable[[Match, Backend], None]) -> Step:
        def step(graph: ir.Graph, backend: Backend) -> None:
            for node in graph if not kernel or kernel in backend.kernels else ():
                for found in pattern.matches(node.outputs[0]) if node.op_type in roots else ():
                    with noting_reason(node) if explains else suppress(Declined):
                        replace(found, backend)
                        break

        return step

    roots = set(pattern.op_types)
    return declare


def in_order(*steps: Step) -> Step:
    def run(graph: ir.Graph, backend: Backend) -> None:
        for step in steps:
            step(graph, backend)

    return run


def with_other_bits(*steps: Step) -> Step:
    """The same, unless the results have to be a plain session's."""

    def run(graph: ir.Graph, backend: Backend) -> None:
        if not backend.same_bits:
            in_order(*steps)(graph, backend)

    return run
