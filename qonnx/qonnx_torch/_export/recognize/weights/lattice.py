"""Find the coarsest even spacing that all values of each row lie on."""

from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np

# Spacings are tried on this many values at a time, which bounds the memory.
_AT_ONCE = 2**18


@dataclass(frozen=True)
class Lattice:
    """`rows = origin + step * index`, within the tolerance that it was found with."""

    origin: np.ndarray
    step: np.ndarray
    index: np.ndarray


def find_lattice(
    rows: np.ndarray, most: int, through_zero: bool, tolerance: float
) -> Lattice | None:
    """With at most `most` steps from zero, or else from a row's least value, to its farthest.

    `tolerance` is a share of the row's largest magnitude.
    """
    low, high = (a.astype(np.float64) for a in (rows.min(axis=1), rows.max(axis=1)))
    size = np.maximum(-low, high)
    origin = 0 * low if through_zero else low
    reach = size if through_zero else high - low
    reach = np.where(reach > tolerance * size, reach, np.inf)
    counts, slack = np.ones(len(rows)), tolerance * size / reach
    index = np.empty(rows.shape, np.int32)
    # The first row alone rules out most float weights.
    chunk = max(1, _AT_ONCE // max(most, rows.shape[1]))
    for part in starmap(slice, pairwise([0, *range(1, len(rows), chunk), len(rows)])):
        viable = np.ones((len(counts[part]), most), bool)
        # A sample settles nearly every row, and the rest of it only confirms.
        for stride in dict.fromkeys((max(1, rows.shape[1] // 64), 1)):
            shares = (rows[part, ::stride] - origin[part, None]) / reach[part, None]
            if not _strike_out(viable, shares, slack[part]):
                return None
        counts[part] = viable.argmax(axis=1) + 1
        index[part] = np.rint(shares * counts[part, None])
    # Any step fits a row that has one value only, so it takes the finest of the others.
    step = reach / counts
    finite = np.isfinite(step)
    return Lattice(origin, np.where(finite, step, step.min()), index) if finite.any() else None


def _strike_out(viable: np.ndarray, shares: np.ndarray, slack: np.ndarray) -> bool:
    """Go on until the least viable n of each row makes its `shares` whole multiples of 1 / n."""
    counts, rows = np.arange(1.0, viable.shape[1] + 1), np.arange(len(shares))
    while rows.size and viable[rows].any(axis=1).all():
        errors = _error(shares[rows], counts[viable[rows].argmax(axis=1), None])
        refuted = errors.max(axis=1) > slack[rows]
        rows, worst = rows[refuted], errors.argmax(axis=1)[refuted]
        # The value that refutes one count refutes most others too.
        viable[rows] &= _error(shares[rows, worst, None], counts) <= slack[rows, None]
    return not rows.size


def _error(shares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    steps = shares * counts
    return np.abs(steps - np.rint(steps)) / counts
