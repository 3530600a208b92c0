"""Interval arithmetic on the expressions that PyTorch builds from sizes."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import sympy

# The least and the largest value. A truth value is 0 or 1.
Interval = tuple[Any, Any]

TRUE, FALSE = (1, 1), (0, 0)
_ANYTHING = (-(2**256), 2**256)


class Bounds:
    """Bounds on expressions, given the range of each size. They are exact at a single point."""

    def __init__(self, ranges: Mapping[str, Interval]) -> None:
        self._ranges = ranges
        self._known: dict[sympy.Basic, Interval] = {}

    def of(self, expression: sympy.Basic) -> Interval:
        if (known := self._known.get(expression)) is None:
            known = self._known[expression] = self._compute(expression)
        return known

    def _compute(self, expression: Any) -> Interval:
        if expression.is_Symbol:
            return self._ranges.get(expression.name, _ANYTHING)
        if not expression.args:
            return (_number(expression),) * 2
        operands = [self.of(argument) for argument in expression.args]
        try:
            if expression.is_Relational and not expression.lhs.is_Boolean:
                return self._compare(expression, *operands)
            if rule := _RULES.get(type(expression).__name__):
                return rule(*operands)
            if all(low == high for low, high in operands):
                return (_number(expression.func(*(low for low, _ in operands))),) * 2
        except (ArithmeticError, TypeError, ValueError):
            pass  # It has no value somewhere in this range, as with a division by zero.
        return (0, 1) if isinstance(expression, sympy.logic.boolalg.Boolean) else _ANYTHING

    def _compare(self, relation: Any, left: Interval, right: Interval) -> Interval:
        """Bounds on each side alone never show that `h // 2 < h`. Bounds on the difference do."""
        rule = _RULES[type(relation).__name__]
        truth = rule(left, right)
        if truth in (TRUE, FALSE):
            return truth
        for form in _differences(relation):
            low, high = form.constant
            for atom, factor in form.factors:
                ends = self.of(atom)[:: 1 if factor > 0 else -1]
                low, high = low + factor * ends[0], high + factor * ends[1]
            truth = rule((-(-low // form.divisor), high // form.divisor), (0, 0))
            if truth in (TRUE, FALSE):
                break
        return truth


class _LinearForm(NamedTuple):
    """`(constant + the sum of factor * atom) / divisor`, all in integers."""

    factors: list[tuple[sympy.Basic, int]]
    constant: Interval
    divisor: int


@functools.lru_cache(maxsize=4096)
def _differences(relation: Any) -> list[_LinearForm]:
    """Forms of `left - right` in which some term occurs twice, so that its bounds can cancel."""
    forms: list[_LinearForm] = []
    if not (relation.lhs.is_integer and relation.rhs.is_integer):
        return forms
    for relaxed in (False, True):
        terms: list[tuple[sympy.Basic, Fraction]] = []
        left = _expand(relation.lhs, Fraction(1), terms, relaxed)
        low, high = _plus(left, _expand(relation.rhs, Fraction(-1), terms, relaxed))
        factors: dict[sympy.Basic, Fraction] = defaultdict(Fraction)
        for atom, factor in terms:
            factors[atom] += factor
        if len(factors) < len(terms):
            divisor = math.lcm(*(Fraction(x).denominator for x in (low, high, *factors.values())))
            whole = [(atom, int(factor * divisor)) for atom, factor in factors.items() if factor]
            forms.append(_LinearForm(whole, (int(low * divisor), int(high * divisor)), divisor))
    return forms


def _expand(term: Any, factor: Fraction, terms: list[Any], relaxed: bool) -> Interval:
    """Append the terms of `factor * term`, and return bounds on the rest of it.

    If `relaxed`, a division by a constant counts as exact, less its remainder.
    """
    kind, args = type(term).__name__, term.args
    if term.is_Integer:
        return (factor * int(term),) * 2
    if kind == "Add":
        return _plus(*(_expand(arg, factor, terms, relaxed) for arg in args))
    if kind == "Mul" and args[0].is_Integer and len(args) == 2:
        return _expand(args[1], factor * int(args[0]), terms, relaxed)
    if relaxed and kind in ("FloorDiv", "CleanDiv") and args[1].is_Integer and args[1] > 0:
        factor /= int(args[1])
        rest = _times((-factor, -factor), (0, int(args[1]) - 1))
        return _plus(rest, _expand(args[0], factor, terms, relaxed))
    terms.append((term, factor))
    return 0, 0


def at(sizes: Mapping[str, int]) -> Bounds:
    return Bounds({name: (size, size) for name, size in sizes.items()})


def _number(atom: Any) -> int | float:
    if atom.is_Boolean:
        return int(bool(atom))
    return int(atom) if atom.is_Integer else float(atom)


def _corners(function: Callable[[Any, Any], Any]) -> Callable[..., Interval]:
    """For a function that is monotonic in each operand."""

    def pair(a: Interval, b: Interval) -> Interval:
        values = [function(x, y) for x in a for y in b]
        return min(values), max(values)

    return lambda *operands: functools.reduce(pair, operands)


def _rising(function: Callable[..., Any]) -> Callable[..., Interval]:
    return lambda *operands: tuple(function(*ends) for ends in zip(*operands, strict=True))


def _quotient(function: Callable[[Any, Any], Any]) -> Callable[..., Interval]:
    corners = _corners(function)
    return lambda a, b: _ANYTHING if b[0] <= 0 <= b[1] else corners(a, b)


_floor_divide = _quotient(lambda a, b: a // b)


def _remainder(a: Interval, b: Interval) -> Interval:
    low, high = _floor_divide(a, b)
    if b[0] == b[1] and low == high:
        return a[0] % b[0], a[1] % b[0]
    if low == high == 0:
        return a
    return (0, b[1] - isinstance(a[0] + b[0], int)) if b[0] > 0 else _ANYTHING


def _power(a: Interval, b: Interval) -> Interval:
    if a[0] < 0 and a[0] != a[1]:
        return _ANYTHING
    if abs(b[1]) > 256:
        # Python would spend its memory on the exact number.
        raise OverflowError
    return _corners(pow)(a, b)


def _less(a: Interval, b: Interval) -> Interval:
    return int(a[1] < b[0]), int(a[0] < b[1])


def _not(a: Interval) -> Interval:
    return 1 - a[1], 1 - a[0]


def _equal(a: Interval, b: Interval) -> Interval:
    return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])


_least, _most = _rising(min), _rising(max)
_plus, _times = _rising(lambda *terms: sum(terms)), _corners(lambda a, b: a * b)

# By the name of the class, since PyTorch has its own beside several of SymPy's.
_RULES: dict[str, Callable[..., Interval]] = {
    "Add": _plus,
    "Mul": _times,
    **dict.fromkeys(("Min", "And"), _least),
    **dict.fromkeys(("Max", "Or"), _most),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_divide),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _quotient(lambda a, b: a / b)),
    **dict.fromkeys(("Mod", "PythonMod"), _remainder),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("FloorToInt", "floor"), _rising(math.floor)),
    **dict.fromkeys(("CeilToInt", "ceiling"), _rising(math.ceil)),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), _rising(math.trunc)),
    "RoundToInt": _rising(round),
    "ToFloat": _rising(float),
    "OpaqueUnaryFn_sqrt": _rising(math.sqrt),
    "OpaqueUnaryFn_log2": _rising(math.log2),
    "Abs": lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    "Not": _not,
    "Equality": _equal,
    "Unequality": lambda a, b: _not(_equal(a, b)),
    "StrictLessThan": _less,
    "StrictGreaterThan": lambda a, b: _less(b, a),
    "LessThan": lambda a, b: _not(_less(b, a)),
    "GreaterThan": lambda a, b: _not(_less(a, b)),
}
