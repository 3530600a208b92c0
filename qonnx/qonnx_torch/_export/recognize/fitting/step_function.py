"""Find every step of a formula, and prove that it has no others.

A range of floats is halved until interval arithmetic shows the formula constant on it. Unlike
probing, that cannot step over a narrow feature.
"""

import numpy as np

from qonnx_core.scheme.arithmetic import StepFunction
from qonnx_core.scheme.term import Term
from qonnx_torch._export.recognize.symbolic.intervals import bounds

_MOST_IN_ONE_CHANNEL = 2**17
_MOST_IN_ALL = 2**22


class NoGrid(Exception):
    """Why a rounding step cannot be written as QDQ, and what would change that."""


class Unbounded(NoGrid):
    def __init__(self) -> None:
        super().__init__(
            "it has no bounds, or more than 65,536 levels. Clamp it to at most 16 bits."
        )


def find_step_function(term: Term, domain: tuple[float, float]) -> StepFunction:
    """The steps of a discrete term, for all float32 inputs in `domain`."""
    term = term.idealized()
    if term.channels > 1:
        # One channel shows more cheaply that there is no end.
        _flat_ranges(term, domain, 1)
    channel, first, value = _flat_ranges(term, domain, term.channels)
    order = np.lexsort((first, channel))
    channel, first, value = channel[order], first[order], value[order]
    starts = np.r_[True, (np.diff(channel) != 0) | (value[1:] != value[:-1])]
    channel, first, value = channel[starts], first[starts], value[starts]
    last = np.where(np.r_[np.diff(channel), 1], _rank(domain[1]), np.roll(first, -1) - 1)
    counts = np.bincount(channel)[:, None]
    index = counts.cumsum(axis=0) - counts + np.minimum(np.arange(counts.max()), counts - 1)
    return StepFunction(_float(first[index]), _float(last[index]), value[index])


def _flat_ranges(term: Term, domain: tuple[float, float], channels: int) -> list[np.ndarray]:
    channel = np.arange(channels)
    first, last = (np.full(channels, _rank(end)) for end in domain)
    found = []
    while channel.size:
        if channel.size > channels * _MOST_IN_ONE_CHANNEL:
            raise Unbounded
        if channel.size > _MOST_IN_ALL:
            raise NoGrid("its channels have too many levels in all to check. Use fewer bits.")
        low, high = bounds(term, _float(first), _float(last), channel)
        flat = (low == high) & np.isfinite(low)
        if (undefined := ~flat & (first == last)).any():
            raise NoGrid(
                f"it overflows or gives NaN, as for {_float(first[undefined])[0]:g}. Clamp before "
                "any cast to an integer type, and keep its scale above zero."
            )
        found.append((channel[flat], first[flat], low[flat]))
        channel, first, last = channel[~flat], first[~flat], last[~flat]
        middle = (first + last) >> 1
        channel = np.concatenate([channel, channel])
        first, last = np.concatenate([first, middle + 1]), np.concatenate([middle, last])
    return [np.concatenate(column) for column in zip(*found, strict=True)]


def _rank(x: float) -> np.int64:
    """Numbers all float32 values in their order, with both zeros as 0."""
    return np.int64(np.float32(abs(x)).view(np.int32)) * (-1 if x < 0 else 1)


def _float(rank: np.ndarray) -> np.ndarray:
    magnitude = np.abs(rank).astype(np.int32).view(np.float32)
    return np.where(rank < 0, -magnitude, magnitude)
