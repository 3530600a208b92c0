"""Log what a trace assumes about the sizes of its inputs.

The graph is the model only where all of these conditions hold. `torch.export` keeps that to itself.
"""

import enum
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import sympy
from torch import Tensor

from qonnx_torch._export.capture.axes import Axis, totals_of
from qonnx_torch._support import symbolic
from qonnx_torch._support.module_scope import ModuleScope, current_line
from qonnx_torch._support.stack import frames_below, is_users
from qonnx_torch._support.torch_internals import BranchOnData

TYPICAL_COUNT = 3
# A user's code that is further out than these only called the export.
_BELOW_THE_MODEL = ("Inputs.call", "capture", "plan_decompositions", "translate")


class Origin(enum.IntEnum):
    """What asked about a size. The first are the likeliest to have shaped the graph."""

    BRANCH = enum.auto()  # the model's own Python
    SQUEEZE = enum.auto()  # which drops an axis at size 1
    OPERATOR = enum.auto()  # such as `split`, for the number of its parts
    STRIDES = enum.auto()  # which ONNX does not have


@dataclass(frozen=True)
class Condition:
    # Its symbols are named after the dynamic axes.
    holds: sympy.Basic
    origin: Origin
    # The module and the user's line, or "".
    place: str = ""
    # PyTorch has proved it from other conditions.
    is_implied: bool = False


def symbol_of(axis: str) -> sympy.Symbol:
    return sympy.Symbol(axis, integer=True, positive=True)


def describe_place(module: str, line: str) -> str:
    return f"in '{module or 'forward'}'" + (f", at {line}" if line else "")


class ConditionLog:
    def __init__(self, axes: Sequence[Axis], scope: ModuleScope) -> None:
        self._axes, self._scope = axes, scope
        self._environment: Any = None
        self._place = ""
        self._symbols: dict[sympy.Basic, sympy.Expr] = {}
        # About sizes that the data decides, which the trace could not ask.
        self.assumptions: dict[sympy.Basic, Condition] = {}
        self._renamed: dict[sympy.Basic, sympy.Basic] = {}
        self._seen: dict[sympy.Basic, Condition] = {}

    @contextmanager
    def watching(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """`inputs` are the traced ones."""
        self._environment = symbolic.environment_of(inputs[0])
        for axis, terms in (*((axis, [axis.name]) for axis in self._axes), *totals_of(self._axes)):
            for index, number in axis.dimensions:
                if not isinstance(size := inputs[index].shape[number], int):
                    self._symbols[symbolic.own_symbol(size)] = sum(map(symbol_of, terms))
        with self.resumed(), symbolic.len_of_selections(self._environment):
            yield

    @contextmanager
    def resumed(self, place: str = "") -> Iterator[None]:
        """Also log what a decomposition assumes, after the model's own code has ended."""
        self._place = place
        with symbolic.deciding(self._environment, self._decide):
            yield

    def note(self, holds: sympy.Basic, origin: Origin, place: str) -> None:
        if holds not in self._seen or origin < self._seen[holds].origin:
            self._seen[holds] = Condition(holds, origin, place)

    def in_axes(self, expression: sympy.Basic) -> sympy.Basic:
        if expression not in self._renamed:
            self._renamed[expression] = sympy.sympify(expression.xreplace(self._symbols))
        return self._renamed[expression]

    def conditions(self) -> list[Condition]:
        """So far, in the order of their origins."""
        guards = dict.fromkeys(symbolic.guards_in(self._environment))
        found = [replace(c, is_implied=c.holds not in guards) for c in self._seen.values()]
        found += [
            Condition(guard, Origin.STRIDES if symbolic.has_stride(guard) else Origin.OPERATOR)
            for guard in guards
            if guard not in self._seen
        ]
        # PyTorch assumes this of every dynamic size, without a guard.
        found += [Condition(sympy.Ne(symbol, 1), Origin.OPERATOR) for symbol in self._symbols]
        distinct: dict[sympy.Basic, Condition] = {}
        for condition in sorted(found, key=lambda condition: condition.origin):
            if condition.holds.free_symbols <= self._symbols.keys():
                holds = self.in_axes(condition.holds)
                if holds.free_symbols:
                    distinct.setdefault(holds, replace(condition, holds=holds))
        return list(distinct.values())

    def _decide(self, expression: sympy.Basic, ask_pytorch: Callable[[], Any]) -> Any:
        try:
            value = ask_pytorch()
        except BranchOnData:
            if isinstance(expression, sympy.Expr) or not symbolic.is_about_sizes(
                self._environment, expression
            ):
                raise
            return self._assume(expression)
        if expression.is_Symbol or expression.args:
            holds, origin = _statement(expression, value), _origin(expression)
            if holds not in self._seen or origin < self._seen[holds].origin:
                self.note(holds, origin, self._here())
        return value

    def _assume(self, expression: sympy.Basic) -> sympy.Basic:
        """Take the path of a selection that is neither empty nor huge."""
        expression = symbolic.at_the_example(self._environment, expression)
        typical = dict.fromkeys(expression.free_symbols, sympy.Integer(TYPICAL_COUNT))
        value = sympy.true if expression.xreplace(typical) else sympy.false
        holds, origin = _statement(expression, value), _origin(expression)
        known = self.assumptions.get(holds)
        if origin is not Origin.STRIDES and (known is None or origin < known.origin):
            self.assumptions[holds] = Condition(holds, origin, self._here())
        return value

    def _here(self) -> str:
        return self._place or describe_place(self._scope.path, current_line())


@sympy.cacheit
def _statement(expression: sympy.Basic, value: Any) -> sympy.Basic:
    if isinstance(expression, sympy.Expr):
        return sympy.Eq(expression, value, evaluate=False)
    return expression if value else sympy.Not(expression)


def _origin(expression: sympy.Basic) -> Origin:
    for frame in frames_below(sys._getframe()):
        if symbolic.chooses_strides(frame):
            return Origin.STRIDES
        if frame.f_code.co_qualname in _BELOW_THE_MODEL:
            break
        if is_users(frame.f_code.co_filename):
            return Origin.BRANCH
        if frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__"):
            break
    return Origin.STRIDES if symbolic.has_stride(expression) else Origin.OPERATOR
