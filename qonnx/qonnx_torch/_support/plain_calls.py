"""Export marks the calls of which it needs only the result, so that they may reuse weights."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor


class HeldWeights:
    """Tensors that export holds anyway. A rounded weight that equals one takes no more memory."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._by_start: dict[Hashable, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if start := _start(tensor):
                self._by_start[start].append(tensor)

    def shared(self, weight: Tensor) -> Tensor:
        alike = self._by_start.get(_start(weight), ())
        return next((each for each in alike if torch.equal(each, weight)), weight)


def _start(x: Tensor) -> Hashable:
    is_weight = x.ndim > 1 and x.numel() and x.layout == torch.strided and x.is_floating_point()
    return (x.dtype, x.shape, x.stride(), *x[0].ravel()[:8].tolist()) if is_weight else None


_held: ContextVar[HeldWeights | None] = ContextVar("plain call", default=None)


def held_weights() -> HeldWeights | None:
    """None outside a plain call."""
    return _held.get()


@contextmanager
def plain_call(held: HeldWeights | None) -> Iterator[None]:
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)
