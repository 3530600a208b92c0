"""The triangular algebra that NumPy lacks. All of it works on stacks of matrices."""

import numpy as np

_BLOCK = 128


def upper_factor(matrix: np.ndarray) -> np.ndarray:
    """The upper triangle U with `U @ U.T == matrix`."""
    return np.ascontiguousarray(np.linalg.cholesky(matrix[..., ::-1, ::-1])[..., ::-1, ::-1])


def solve_factored(upper: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The x with `upper @ upper.T @ x == right`."""
    x, starts = right.copy(), range(0, upper.shape[-1], _BLOCK)
    inverses = [np.linalg.inv(upper[..., s : s + _BLOCK, s : s + _BLOCK]) for s in starts]
    for start, inverse in reversed(list(zip(starts, inverses, strict=True))):
        own, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        x[..., own, :] = inverse @ (x[..., own, :] - upper[..., own, later] @ x[..., later, :])
    for start, inverse in zip(starts, inverses, strict=True):
        own = slice(start, start + _BLOCK)
        known = upper[..., :start, own].swapaxes(-1, -2) @ x[..., :start, :]
        x[..., own, :] = inverse.swapaxes(-1, -2) @ (x[..., own, :] - known)
    return x
