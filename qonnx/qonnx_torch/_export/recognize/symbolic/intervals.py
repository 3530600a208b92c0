"""Bound a formula over whole ranges of inputs.

Each step is monotonic in each operand, and so is its rounding. Its results at the corners, in
the same precision, therefore enclose all others, with no margin to add. NaN means "anything".
"""

import numpy as np

from qonnx_core.scheme.term import Term, compute

Interval = tuple[np.ndarray, np.ndarray]

# The inputs that a proof covers. Beyond them, a quantizer's own arithmetic may overflow.
EVERYTHING = (-(2.0**64), 2.0**64)


def bounds(term: Term, low: np.ndarray, high: np.ndarray, channel: np.ndarray) -> Interval:
    """The least and greatest value of the idealized `term`, for inputs from `low` to `high`."""
    known: dict[Term, Interval] = {}
    with np.errstate(all="ignore"):
        for part in term.parts:
            if part.value is not None:
                value = part.value[channel] if part.value.ndim else part.value
                known[part] = value, value
            else:
                operands = [known[arg] for arg in part.args]
                known[part] = _step(part, operands) if operands else (low, high)
    least, greatest, _ = np.broadcast_arrays(*known[term], channel)
    return least, greatest


def _step(term: Term, operands: list[Interval]) -> Interval:
    a, b = operands[0], operands[-1]
    match term.op:
        case "Neg" | "Not":
            return compute(term, [a[1]]), compute(term, [a[0]])
        case "Sub":
            return a[0] - b[1], a[1] - b[0]
        case "Abs":
            return np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])
        case "Mul" | "Div":
            corners = [compute(term, [x, y]) for x in a for y in (b[:1] if b[0] is b[1] else b)]
            low, high = np.minimum.reduce(corners), np.maximum.reduce(corners)
            if term.op == "Div":
                return np.where((b[0] <= 0) & (b[1] >= 0), np.nan, low), high
            return low, high
        case "Less":
            return _decided(a[1] < b[0], a[0] >= b[1], a, b)
        case "LessOrEqual":
            return _decided(a[1] <= b[0], a[0] > b[1], a, b)
        case "Equal":
            return _decided((a[0] == b[1]) & (a[1] == b[0]), (a[1] < b[0]) | (b[1] < a[0]), a, b)
        case "Where":
            (always, ever), yes, no = operands
            low = np.where(always, yes[0], np.where(ever, np.minimum(yes[0], no[0]), no[0]))
            high = np.where(always, yes[1], np.where(ever, np.maximum(yes[1], no[1]), no[1]))
            return low, high
    return compute(term, [x[0] for x in operands]), compute(term, [x[1] for x in operands])


def _decided(always: np.ndarray, never: np.ndarray, a: Interval, b: Interval) -> Interval:
    known = (a[0] <= a[1]) & (b[0] <= b[1])
    return always & known, ~(never & known)
