"""Export marks the calls of which it needs only the result, so that they may reuse weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_plain: ContextVar[bool] = ContextVar("plain call", default=False)


def is_plain_call() -> bool:
    return _is_plain.get()


@contextmanager
def plain_call(is_plain: bool) -> Iterator[None]:
    token = _is_plain.set(is_plain)
    try:
        yield
    finally:
        _is_plain.reset(token)
