"""x86 CPUs without VNNI add pairs of 8-bit products in int16, where the sum can saturate."""

import numpy as np

INT16_MAX = 32767


def largest_pairs(rows: np.ndarray) -> np.ndarray:
    """For each row, the largest size that the sum of two weights of one sign can have."""
    # NumPy sorts bytes by counting only if asked for a stable order.
    ordered = np.sort(rows, axis=1, kind="stable")
    highest, lowest = ordered[:, -2:].astype(np.int64), ordered[:, :2].astype(np.int64)
    return np.maximum(highest.clip(min=0).sum(axis=1), -lowest.clip(max=0).sum(axis=1))
