"""Tell whether a formula without rounding is a ramp, a hard sigmoid or a hard swish.

Between two kinks such a formula is a polynomial of degree two at most, so three points of each
piece decide. This is about real numbers: rounding errors are left aside.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import numpy as np

from qonnx_core.scheme.term import COMPARISONS, TO_WHOLE, Term, X, apply, constant

_REACH = 2.0**16
_TOLERANCE = 2.0**-21
_MOST_KINKS = 16


def hard_activation(term: Term) -> str | None:
    """The name of our function that `term` equals, if any."""
    if (kinks := _kinks(term, [-3.0, 3.0])) is None:
        return None
    if _agrees(term, kinks, lambda x: np.clip(x + 3, 0, 6) / 6):
        return "HardSigmoid"
    return "HardSwish" if _agrees(term, kinks, lambda x: x * np.clip(x + 3, 0, 6) / 6) else None


def as_ramp(term: Term) -> Term | None:
    """`term` as a clamp, a factor and an offset, as for `(|x| - |x - a| + a) / 2`."""
    if (kinks := _kinks(term, [])) is None or kinks.shape[1] < 4:
        return None
    channel = np.arange(len(kinks))[:, None]
    for left, right in combinations(kinks.T[1:-1, :, None], 2):
        if (left < right).all():
            bottom = term(left, channel)
            slope = (term(right, channel) - bottom) / (right - left)
            offset = bottom - slope * left
            low, high, factor, shift = (constant(a[:, 0]) for a in (left, right, slope, offset))
            ramp = apply(
                "Add", apply("Mul", apply("Min", apply("Max", X, low), high), factor), shift
            )
            if _agrees(term, kinks, partial(ramp, channel=channel)):
                return ramp
    return None


def _agrees(term: Term, kinks: np.ndarray, expected: Callable[[np.ndarray], np.ndarray]) -> bool:
    left, width = kinks[:, :-1], np.diff(kinks)
    x = np.hstack([kinks, *(left + share * width for share in (0.25, 0.5, 0.75))])
    actual, wanted = term(x, np.arange(len(kinks))[:, None]), expected(x)
    size = np.maximum(np.abs(wanted), np.abs(expected(kinks[:, 1:-1])).max(axis=1, keepdims=True))
    return bool((np.abs(actual - wanted) <= _TOLERANCE * size).all())


def _kinks(term: Term, known: list[float]) -> np.ndarray | None:
    """For each channel, in order and between two far ends, where the formula changes its form."""
    term = term.idealized()
    if term.has(*TO_WHOLE, "Within") or not term.has("Abs", "Min", "Max", *COMPARISONS):
        return None
    kinks = np.tile([-_REACH, *known, _REACH], (term.channels, 1))
    degree: dict[Term, int] = {}
    for part in term.parts:
        degrees = [degree[arg] for arg in part.args]
        degree[part] = sum(degrees) if part.op == "Mul" else max(degrees, default=int(part is X))
        if degree[part] > 2 or (part.op == "Div" and degrees[1]):
            return None
        if part.op in ("Abs", "Sign", "Min", "Max", *COMPARISONS):
            if degree[part] > 1 or kinks.shape[1] > _MOST_KINKS:
                return None
            zeros = _zeros(apply("Sub", *part.args) if degrees[1:] else part.args[0], kinks)
            beyond = np.concatenate([-zeros[:, 0], zeros[:, -1]])
            # Still further out, a zero only comes from the noise in a slope of 0.
            if ((beyond >= _REACH) & (beyond < 2.0**44)).any():
                return None
            inside = (kinks[:, :-1] < zeros) & (zeros < kinks[:, 1:])
            new = np.where(inside, zeros, kinks[:, 1:2])[:, inside.any(axis=0)]
            kinks = np.sort(np.hstack([kinks, new]))
            if part.op in ("Sign", *COMPARISONS):
                degree[part] = 0
    return kinks


def _zeros(linear: Term, kinks: np.ndarray) -> np.ndarray:
    """Where the line through each piece crosses zero."""
    channel, left, right = np.arange(len(kinks))[:, None], kinks[:, :-1], kinks[:, 1:]
    # Two inner points of each piece, near its end that is nearest to zero, for precision.
    reach = np.minimum((right - left) / 3, 1)
    near = np.clip(0, left + reach, right - 2 * reach)
    at_near = linear(near, channel)
    with np.errstate(all="ignore"):
        return near - at_near * reach / (linear(near + reach, channel) - at_near)
