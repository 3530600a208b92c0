"""Several codes to a byte, the first in its lowest bits."""

import numpy as np


def bit_shifts(bits: int) -> np.ndarray:
    return np.arange(0, 8, bits, dtype=np.uint8)


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """A column of bytes. The codes must fill the last one."""
    groups = codes.astype(np.uint8).reshape(-1, 8 // bits)
    return np.bitwise_or.reduce(groups << bit_shifts(bits), axis=1, keepdims=True)


def unpack_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    return ((packed.reshape(-1, 1) >> bit_shifts(bits)) & np.uint8(2**bits - 1)).ravel()
