"""Show how far a step has come: as a bar on a terminal, and as a line now and then in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 10


def with_progress(items: Iterable[Item], label: str, total: int | None) -> Iterable[Item]:
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        return track(items, label, total=total, console=console, transient=True)
    return _logged(items, label, total)


def _logged(items: Iterable[Item], label: str, total: int | None) -> Iterator[Item]:
    start = last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
            last, state = now, f"{done} in {now - start:.0f} s"
            if total and total >= done:
                state = f"{done} of {total}, {(now - start) * (total / done - 1):.0f} s left"
            print(f"{label}: {state}", file=sys.stderr, flush=True)
