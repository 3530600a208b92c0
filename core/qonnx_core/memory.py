"""Keep the process's memory near that of what it really holds."""

import ctypes
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Below this, it is not worth a call.
_LARGE_TENSOR = 2**20
# Not empty while we keep the garbage collector off.
_pauses: list[None] = []


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def return_free_memory(after_bytes: int = _LARGE_TENSOR) -> None:
    """glibc seldom reuses the hole that an aligned tensor leaves between two that stay."""
    if after_bytes >= _LARGE_TENSOR and (trim := _malloc_trim()) is not None:
        trim(0)


@contextmanager
def collected_at_the_end() -> Iterator[None]:
    """For work on graphs, whose many small objects refer to each other and hold large weights.

    Python would search them again and again meanwhile, and then count them as old and keep them.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        return_free_memory()
        _resume()


def _resume() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


# The thread that paused the collector does not go on in a child.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
