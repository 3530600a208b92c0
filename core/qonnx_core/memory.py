"""Keep the process's memory near that of what it really holds."""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Below this, it is not worth a call.
_LARGE_TENSOR = 2**20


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
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        return_free_memory()
        if was_enabled:
            gc.enable()
