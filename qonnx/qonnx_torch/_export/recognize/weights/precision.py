"""How closely a stored form has to give a weight's values."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

# How far float32 arithmetic moves a level, as a share of the largest one in its block.
TOLERANCE = 2.0**-20


@dataclass(frozen=True)
class Precision:
    """The float type in which a weight's levels were computed."""

    dtype: ir.DataType

    @classmethod
    def candidates(cls, values: np.ndarray) -> list["Precision"]:
        """Float32, and then the narrowest 16-bit type that holds these values."""
        sample = values.ravel()[:: 1 + values.size // 4096]
        narrow = (cls(dtype) for dtype in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16))
        return [FLOAT32, *[p for p in narrow if (p.rounded(sample) == sample).all()][:1]]

    def rounded(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return values.astype(self.dtype.numpy()).astype(np.float32)

    def origins(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each value, the least and the greatest number that could have become it."""
        wide = blocks.astype(np.float64)
        if self.dtype == ir.DataType.FLOAT:
            slack = TOLERANCE / 2 * np.abs(wide).max(axis=1, keepdims=True)
            return wide - slack, wide + slack
        narrow = blocks.astype(self.dtype.numpy())
        below, above = (
            np.nextafter(narrow, np.array(end, narrow.dtype)) for end in (-np.inf, np.inf)
        )
        return (wide + below.astype(np.float64)) / 2, (wide + above.astype(np.float64)) / 2


FLOAT32 = Precision(ir.DataType.FLOAT)


def is_close(decoded: np.ndarray, values: np.ndarray) -> bool:
    """Whether they differ by no more than float32's rounding errors."""
    if decoded.shape != values.shape:
        return False
    errors, size = np.abs(decoded - values), np.abs(values)
    # A channel of small weights must not hide behind the large ones.
    largest = np.minimum(size.max(axis=0, keepdims=True), size.max(axis=-1, keepdims=True))
    largest = np.where(largest > 0, largest, size.max())
    return bool((errors <= np.minimum(64 * largest, 2 * size.max()) * TOLERANCE).all())
