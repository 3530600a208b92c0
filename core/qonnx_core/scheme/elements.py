"""Element types whose values are not whole numbers: small floats, and codebooks."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir


@dataclass(frozen=True, eq=False)
class Element:
    name: str
    # All its finite values, in rising order. A code is an index into them.
    values: np.ndarray
    # ONNX's type for it. Without one, a file holds the codes and the values.
    dtype: ir.DataType | None = None

    @classmethod
    def of_type(cls, dtype: ir.DataType) -> "Element":
        values = np.arange(256, dtype=np.uint8).view(dtype.numpy()).astype(np.float32)
        return cls(dtype.name.lower(), np.unique(values[np.isfinite(values)]) + 0, dtype)

    def nearest(self, x: np.ndarray) -> np.ndarray:
        """The code of each value. Ties go down, so this is for values that lie on a level."""
        return np.searchsorted(self.thresholds, x).astype(np.uint8)

    def codes(self, x: np.ndarray) -> np.ndarray:
        """As a saturating cast rounds `x`."""
        if self.dtype is not None:
            x = (
                x.clip(self.values[0], self.values[-1])
                .astype(self.dtype.numpy())
                .astype(np.float32)
            )
        return self.nearest(x)

    @property
    def thresholds(self) -> np.ndarray:
        return (self.values[1:].astype(np.float64) + self.values[:-1]) / 2


E4M3 = Element.of_type(ir.DataType.FLOAT8E4M3FN)
E5M2 = Element.of_type(ir.DataType.FLOAT8E5M2)
# As in MXFP4 and NVFP4. ONNX has the type from opset 23, but onnxruntime's CPU provider has no DQ.
E2M1 = Element(
    "float4e2m1", np.array([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
)
