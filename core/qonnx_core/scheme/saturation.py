"""On some CPUs, onnxruntime's int8 kernels add pairs of products in int16, which can overflow."""

import enum

import numpy as np

INT16_MAX = 32767


class Hazard(enum.Flag):
    """The kernels that do so. With uint8 weights, onnxruntime uses none of them."""

    NONE = 0
    # x86 without VNNI: uint8 times int8, in every layer but a depthwise one.
    X86 = enum.auto()
    # Arm multiplies int8 by int8, so only -128 * -128, twice, overflows. CPUs with dot products
    # have other kernels for dense layers, but not for depthwise ones.
    ARM_DENSE = enum.auto()
    ARM_DEPTHWISE = enum.auto()
    ARM = ARM_DENSE | ARM_DEPTHWISE
    ANY = X86 | ARM


def overflows_on_arm(rows: np.ndarray) -> bool:
    """For int8 weights, with a row for each output channel. Any input can have the lowest code."""
    return bool((np.count_nonzero(rows == -128, axis=1) > 1).any())


def largest_pairs(rows: np.ndarray) -> np.ndarray:
    """For each row, the largest size that the sum of two weights of one sign can have."""
    wide, sums = rows.astype(np.promote_types(rows.dtype, np.int16), order="C"), []
    for side in (wide, np.negative(wide)):
        first = np.take_along_axis(side, places := side.argmax(1)[:, None], 1)[:, 0].clip(min=0)
        np.put_along_axis(side, places, 0, 1)
        sums.append(first.astype(np.int64) + side.max(1))
    return np.maximum(*sums)
