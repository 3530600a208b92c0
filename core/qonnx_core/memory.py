"""Keep export's peak memory near that of what it really holds."""

import ctypes
import functools
import sys
from collections.abc import Callable

# Below this, it is not worth a call.
_LARGE_TENSOR = 2**20


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def return_free_memory(after_bytes: int = _LARGE_TENSOR) -> None:
    """glibc seldom reuses the hole that an aligned tensor leaves between two that stay."""
    if after_bytes >= _LARGE_TENSOR and (trim := _malloc_trim()) is not None:
        trim(0)
