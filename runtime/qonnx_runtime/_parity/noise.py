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
) -> Iterator[tuple[str, np.ndarray | None]]:
    """For each tensor in `errors`, how far apart its values have come so far, run after run.

    A run gives None if noise changed the tensor's size, as by moving a score over a threshold.
    """
    bounds: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    left: dict[str, list[int]] = {name: [] for name in errors}
    for _ in range(_MOST_RUNS + 1):
        if not left:
            return
        results = run_with_jitter()
        for name, counts in list(left.items()):
            if (x := results[name].astype(errors[name].dtype, copy=False)).shape != errors[
                name
            ].shape:
                yield name, None
                continue
            low, high = bounds.get(name, (x, x))
            low, high = bounds[name] = np.fmin(low, x), np.fmax(high, x)
            with np.errstate(invalid="ignore", over="ignore"):
                spread = np.nan_to_num(high - low, copy=False, nan=0, posinf=0)
            yield name, spread
            counts.append(int((errors[name] > spread).sum()))
            if len(counts) > _PATIENCE + 1 and _MANY < counts[-1] == counts[-1 - _PATIENCE]:
                del left[name]
