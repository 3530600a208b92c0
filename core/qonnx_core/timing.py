"""Time several calls side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

Run = Callable[[], object]


def median_times(runs: Mapping[str, Run], seconds: float = 2.0) -> dict[str, float]:
    """Seconds for each call. They take turns, so that the machine's noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for name, run in runs.items():
            run()  # brings its own data back into the caches
            for _ in range(3):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}
