"""Show which stage an export has reached."""

import sys
import time

# An export that ends sooner needs no report.
_QUIET_SECONDS = 1.0
# Capture alone may take long for a model with this many modules.
_MANY_MODULES = 30


class Progress:
    def __init__(self, verbose: bool = False, modules: int = 0) -> None:
        self._verbose, self._start = verbose, time.monotonic()
        self._quiet_seconds = 0 if modules >= _MANY_MODULES else _QUIET_SECONDS

    def __call__(self, stage: str) -> None:
        elapsed = time.monotonic() - self._start
        if self._verbose and elapsed >= self._quiet_seconds:
            print(f"Export, {elapsed:3.0f} s: {stage}", file=sys.stderr, flush=True)


SILENT = Progress()
