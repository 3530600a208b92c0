"""Warnings that a model gives while it runs, in a way that export can repeat in its summary.

Python's warnings alone would not do: some model libraries switch them off on import.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from qonnx_core.errors import warn

_collected: ContextVar[dict[str, None] | None] = ContextVar("notices", default=None)


def notify(text: str) -> None:
    if (collected := _collected.get()) is None:
        warn(text, stacklevel=2)
    else:
        collected[text] = None


@contextmanager
def collected_notices() -> Iterator[dict[str, None]]:
    """Gather them as keys, instead of warning."""
    token = _collected.set(collected := dict[str, None]())
    try:
        yield collected
    finally:
        _collected.reset(token)
