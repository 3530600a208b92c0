"""Arithmetic on sizes that are not known before a run."""

from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import zip_longest

import onnx_ir as ir

# A number, or a product of symbols, such as "size_0*size_3*64". Equal products have equal text.
Size = int | str
Sizes = tuple[Size, ...]


def sizes_of(x: ir.Value | None) -> Sizes | None:
    """None if not even the rank is known. For a graph that `infer_tensors` has seen."""
    if x is None or x.shape is None:
        return None
    return tuple(size if isinstance(size, int) else str(size.value) for size in x.shape)


def have_one_shape(a: ir.Value | None, b: ir.Value | None) -> bool:
    return (sizes := sizes_of(a)) is not None and sizes == sizes_of(b)


def may_be_one(size: Size) -> bool:
    return _factors([size])[0] == 1


def is_size(number: Size) -> bool:
    """Whether it is sure to be neither negative nor, while the inputs have elements, 0."""
    return number > 0 if isinstance(number, int) else not number.startswith("number")


def product(sizes: Iterable[Size]) -> Size:
    return _joined(*_factors(sizes))


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless it is sure to leave no remainder."""
    (above, symbols), (below, others) = _factors([dividend]), _factors([divisor])
    if not below or above % below or others - symbols:
        return None
    return _joined(above // below, symbols - others)


def _factors(sizes: Iterable[Size]) -> tuple[int, Counter[str]]:
    number, symbols = 1, Counter[str]()
    for size in sizes:
        for factor in str(size).split("*"):
            if factor[0].isalpha():
                symbols[factor] += 1
            else:
                number *= int(factor)
    return number, symbols


def _joined(number: int, symbols: Counter[str]) -> Size:
    if not symbols or not number:
        return number
    return "*".join([*sorted(symbols.elements()), *[str(number)] * (number != 1)])


class Symbols:
    """Names the sizes of one graph that are neither numbers nor products."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        # For the result of a broadcast, the sizes that went into it.
        self._members: dict[Size, frozenset[Size]] = {}
        # For (size + offset) // divisor, those three.
        self._floors: dict[str, tuple[str, int, int]] = {}

    def named(self, *formula: Hashable, kind: str = "size") -> str:
        """The same symbol for the same formula."""
        return self._names.setdefault((kind, formula), f"{kind}_{len(self._names)}")

    def new(self) -> str:
        return self.named(len(self._names))

    def floor(self, size: str, offset: int, divisor: int, is_axis: bool = False) -> str:
        """(size + offset) // divisor. A chain of them is one, however it is written.

        `is_axis` says that a tensor has this size. Otherwise it may be a mere number.
        """
        base, before, inner = self._floors.get(size, (size, 0, 1))
        offset, divisor = before + offset * inner, inner * divisor
        if (offset, divisor) == (0, 1):
            return base
        kind = "size" if is_axis or offset >= divisor - 1 else "number"
        symbol = self.named("floor", base, offset, divisor, kind=kind)
        self._floors[symbol] = base, offset, divisor
        return symbol

    def total(self, sizes: Iterable[Size]) -> Size:
        terms = list(sizes)
        number = sum(size for size in terms if isinstance(size, int))
        symbols = sorted(size for size in terms if isinstance(size, str))
        if number == 0 and len(set(symbols)) == 1:
            return product([len(symbols), symbols[0]])
        if len(symbols) == 1:
            return self.floor(symbols[0], number, 1, is_axis=True)
        return self.named("sum", number, *symbols) if symbols else number

    def broadcast(self, *shapes: Sizes) -> Sizes:
        axes = zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(self._common(set(sizes) - {1}) for sizes in axes)[::-1]

    def _common(self, sizes: set[Size]) -> Size:
        if numbers := [size for size in sizes if isinstance(size, int)]:
            return numbers[0]
        if len(sizes) < 2:
            return next(iter(sizes), 1)
        # Any of them may turn out to be 1, so the result equals none for sure.
        members = frozenset().union(*(self._members.get(size, {size}) for size in sizes))
        self._members[symbol := self.named("broadcast", members)] = members
        return symbol
