"""A second opinion on values that differ from PyTorch's: can float noise alone move them so far?"""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from qonnx_runtime._parity.runners import Arrays

# A code that float noise can flip does so in about every other run.
_MOST_RUNS = 32
# A tensor is given up if so many runs explain none of its many differences.
_PATIENCE, _MANY = 3, 16


def measure_spreads(
    run_with_jitter: Callable[[], Arrays], errors: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """For each tensor in `errors`, how far apart its values have come so far, run after run."""
    first = {name: x.astype(np.float64) for name, x in run_with_jitter().items()}
    bounds = {name: (x, x) for name, x in first.items() if x.shape == errors[name].shape}
    left: dict[str, list[int]] = {name: [] for name in bounds}
    for _ in range(_MOST_RUNS):
        if not bounds:
            return
        results = run_with_jitter()
        for name, (low, high) in list(bounds.items()):
            if (x := results[name]).shape != low.shape:
                continue
            low, high = bounds[name] = np.fmin(low, x), np.fmax(high, x)
            with np.errstate(invalid="ignore"):
                spread = np.nan_to_num(high - low, nan=0, posinf=0)
            yield name, spread
            counts = left[name]
            counts.append(int((errors[name] > spread).sum()))
            if len(counts) > _PATIENCE and _MANY < counts[-1] == counts[-1 - _PATIENCE]:
                del bounds[name]
