"""Inputs that are rounded as the model runs, to int8 with a scale for each block of a row.

The arithmetic is that of onnxruntime's MatMulNBits on x86, with `accuracy_level=4`.
"""

import numpy as np

LARGEST_CODE = 127
# The sizes that MatMulNBits takes.
BLOCK_SIZES = (16, 32, 64, 128, 256)
DEFAULT_BLOCK = 32
# Keeps a block of zeros from dividing by zero.
SMALLEST_PEAK = 1e-30


def block_steps(x: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each value lies, in steps, as [blocks, block], and each block's scale.

    A row's last block is filled with zeros.
    """
    widths = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)]
    blocks = np.pad(x, widths).reshape(-1, block)
    peaks = np.maximum(np.abs(blocks).max(1, keepdims=True), np.float32(SMALLEST_PEAK))
    return blocks * (np.float32(LARGEST_CODE) / peaks), peaks / np.float32(LARGEST_CODE)


def rounded_in_blocks(x: np.ndarray, block: int) -> np.ndarray:
    steps, scales = block_steps(x, block)
    return (np.rint(steps) * scales).reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]
