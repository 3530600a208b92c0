"""Let one thread at a time work on a model.

While it traces, `torch.export` patches `nn.Module` and sets flags for the whole process.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def one_thread_at_a_time() -> Iterator[None]:
    with _lock:
        yield


def _renew_lock() -> None:
    """The thread that holds it may not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
