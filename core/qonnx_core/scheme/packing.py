"""Several codes to a byte, the first in its lowest bits."""

import functools

import numpy as np


def bit_shifts(bits: int) -> np.ndarray:
    return np.arange(0, 8, bits, dtype=np.uint8)


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """A column of bytes. The codes must fill the last one."""
    groups = codes.astype(np.uint8).reshape(-1, 8 // bits)
    columns = (column << shift for column, shift in zip(groups.T, bit_shifts(bits), strict=True))
    return functools.reduce(np.bitwise_or, columns)[:, None]


def unpack_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    mask = np.uint8(2**bits - 1)
    return np.stack([packed.ravel() >> shift & mask for shift in bit_shifts(bits)], 1).ravel()
