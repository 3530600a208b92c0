"""See through arithmetic in which the input cancels out, such as `x + (q - x)`."""

from collections import Counter

import numpy as np

from qonnx_core.scheme.term import JUMPS, TO_WHOLE, Term, apply, truncated
from qonnx_torch._export.recognize.symbolic.piecewise import as_ramp

_NOISE = 2.0**-13


def simplified(term: Term) -> Term:
    """`term`, or a simpler one with the same bits, or an `Ideally` of the two."""
    if term.op not in ("Add", "Sub"):
        return term
    if (same := _same_bits(term)) is not None:
        return same
    if (remainder := _what_remains(term)) is not None:
        return apply("Ideally", term, remainder)
    # Interval arithmetic cannot bound a difference of two unbounded terms.
    if all(arg.value is None for arg in term.args) and (ramp := as_ramp(term)) is not None:
        return apply("Ideally", term, ramp)
    return term


def noisy_before_rounding(term: Term) -> list[Term]:
    """The idealized parts of `term` whose rounding errors could move a value over a threshold."""
    rounded = {part for step in term.parts if step.op in JUMPS for part in step.parts}
    return [part for part in term.parts if part.op == "Ideally" and part in rounded]


def noise(part: Term, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far `part` can stray from its ideal bounds, for inputs up to 1,000 times as large."""
    written, simpler = part.args
    if simpler in written.parts:
        # `x + (0 - x)` is exact.
        return _NOISE * np.abs(low), _NOISE * np.abs(high)
    size = _NOISE * np.maximum(np.abs(low), np.abs(high))
    return size, size


def _same_bits(term: Term) -> Term | None:
    """`q + (x - x)`, and `x + (round(x) - x)`, whose rounding errors cancel."""
    for x, difference in [term.args, term.args[::-1]][: 2 if term.op == "Add" else 1]:
        if difference.op == "Sub":
            plus, minus = difference.args if term.op == "Add" else difference.args[::-1]
            if plus is minus:
                return x
            if minus is x and plus in _nearest_wholes(x):
                return plus
    return None


def _nearest_wholes(x: Term) -> list[Term]:
    """Ways to round `x` to a whole number next to it."""
    sign, away = apply("Sign", x), apply("Floor", apply("Add", apply("Abs", x), 0.5))
    return [
        *(apply(op, x) for op in TO_WHOLE),
        apply("Floor", apply("Add", x, 0.5)),
        apply("Ceil", apply("Sub", x, 0.5)),
        apply("Mul", sign, away),
        apply("Mul", away, sign),
        truncated(x),
        truncated(apply("Add", x, apply("Mul", sign, 0.5))),
    ]


def _what_remains(term: Term) -> Term | None:
    """`q`, if `term` is a sum of `q`, `x` and `-x` in any order."""
    for opened in (0, 1):
        counts: Counter[Term] = Counter()
        for index, (arg, sign) in enumerate(_summands(term)):
            for part, own in _summands(arg) if index == opened else [(arg, 1)]:
                counts[part] += sign * own
        if sorted(counts.values()) == [0, 1]:
            return counts.most_common(1)[0][0]
    return None


def _summands(term: Term) -> list[tuple[Term, int]]:
    if term.op == "Neg":
        return [(part, -sign) for part, sign in _summands(term.args[0])]
    if term.op not in ("Add", "Sub"):
        return [(term, 1)]
    signed = zip(term.args, (1, 1 if term.op == "Add" else -1), strict=True)
    return [(arg.args[0], -sign) if arg.op == "Neg" else (arg, sign) for arg, sign in signed]
