"""Solve conditions on sizes, by branch and bound on their ranges."""

import functools
from collections.abc import Iterable, Mapping
from contextlib import suppress

import sympy

from qonnx_torch._export.capture.axes import Sizes
from qonnx_torch._export.record.bounds import FALSE, TRUE, Bounds, Interval

_LARGEST_SIZE = 2**31 - 1
# A threshold takes 60 boxes at most. An identity such as `(h + -h % 7) % 7 == 0` takes no end.
_FEW_BOXES, _MANY_BOXES = 80, 250


class Undecided(Exception):
    """No solution was found, and no proof that there is none."""


def solve(
    conditions: Iterable[sympy.Basic],
    near: Sizes,
    within: Mapping[str, Interval] | None = None,
    *,
    thorough: bool = True,
) -> Sizes | None:
    """Sizes at which all `conditions` hold, close to `near`. None proves that there are none."""
    conditions = list(conditions)
    everything = dict.fromkeys(near, (1, _LARGEST_SIZE)) | dict(within or {})
    try:
        return _search(conditions, near, everything, _MANY_BOXES if thorough else _FEW_BOXES)
    except Undecided:
        if not thorough or within or len(near) == 1:
            raise
    # The search may have spent itself on one axis, where the answer lay along another.
    held = {name: (size, size) for name, size in near.items()}
    names = sorted({name for condition in conditions for name in _names(condition)})
    tries = [(near, held | {name: everything[name]}) for name in names]
    tries.append((near | dict.fromkeys(names, 1), held | dict.fromkeys(names, (1, 8))))
    for start, box in tries:
        with suppress(Undecided):
            if sizes := _search(conditions, start, box, _FEW_BOXES):
                return sizes
    raise Undecided


def _search(
    conditions: list[sympy.Basic], near: Sizes, whole: dict[str, Interval], most_boxes: int
) -> Sizes | None:
    boxes, is_proof = [(whole, conditions)], True
    for _ in range(most_boxes):
        if not boxes:
            break
        box, pending = boxes.pop()
        if (still_open := _open_in(box, pending)) is None:
            continue
        if not still_open:
            return {name: min(max(near[name], low), high) for name, (low, high) in box.items()}
        # Whichever is closest to being settled comes first, so that axes are solved one by one.
        free = ([n for n in _names(each) if box[n][0] < box[n][1]] for each in still_open)
        if not (names := min(free, key=len)):
            is_proof = False
            continue
        parts = _parts(*box[names[0]], near[names[0]])
        boxes += [(box | {names[0]: part}, still_open) for part in reversed(parts)]
    if boxes or not is_proof:
        raise Undecided
    return None


def _open_in(box: Mapping[str, Interval], pending: list[sympy.Basic]) -> list[sympy.Basic] | None:
    """The conditions that may go either way in `box`. None if one is false throughout."""
    bounds, still_open = Bounds(box), []
    for condition in pending:
        if (truth := bounds.of(condition)) == FALSE:
            return None
        if truth != TRUE:
            still_open.append(condition)
    return still_open


@functools.lru_cache(maxsize=4096)
def _names(condition: sympy.Basic) -> list[str]:
    return sorted(symbol.name for symbol in condition.free_symbols)


def _parts(low: int, high: int, near: int) -> list[Interval]:
    """The range in pieces, the nearest first. Upwards, their widths double."""
    if low <= near <= high:
        parts = [(near, near), (low, near - 1), (near + 1, high)]
        return [part for part in parts if part[0] <= part[1]]
    middle = min((low + high) // 2, 2 * low)
    parts = [(low, middle), (middle + 1, high)]
    return parts if near < low else parts[::-1]
