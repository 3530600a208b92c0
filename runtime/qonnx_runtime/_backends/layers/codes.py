"""The one reader of a scale and a zero point."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input, operand
from qonnx_runtime._backends.matching.forms import matches
from qonnx_runtime._backends.matching.reasons import Declined, fixed, require

UINT8, INT8, UINT16 = ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT16
# Between these, no product or quotient of two scales leaves float32's normal range.
LEAST_SCALE, LARGEST_SCALE = 1e-15, 1e15


class CodeGrid(NamedTuple):
    """One scale and one zero point for a whole tensor."""

    scale: np.float32
    zero: int
    dtype: ir.DataType

    @property
    def unsigned_zero(self) -> int:
        """Our kernels take int8 codes as uint8 ones that are 128 higher."""
        return self.zero + 128 * (self.dtype == INT8)

    def attributes(self, prefix: str = "") -> dict[str, float]:
        return {f"{prefix}scale": float(self.scale), f"{prefix}zero": self.unsigned_zero}

    def levels(self, codes: np.ndarray) -> np.ndarray:
        """As onnxruntime's DQ computes them."""
        return (codes.astype(np.int32) - self.zero).astype(np.float32) * self.scale

    def codes(self, real: np.ndarray) -> np.ndarray:
        """As its Q does."""
        limits = np.iinfo(dtype := self.dtype.numpy())
        with np.errstate(over="ignore"):
            return (
                (np.rint(real / self.scale) + self.zero).clip(limits.min, limits.max).astype(dtype)
            )


@dataclass(frozen=True)
class Codes:
    """Integers, and the values that hold their scale and zero point, by default 1 and 0."""

    value: ir.Value
    scale: ir.Value | None = None
    zero: ir.Value | None = None
    # That along which several scales run. None leaves it to the operator.
    axis: int | None = None

    @staticmethod
    def of(node: ir.Node) -> "Codes":
        """Those that a Q gives, or that a DQ takes."""
        value = node.outputs[0] if node.op_type == "QuantizeLinear" else first_input(node)
        return Codes(value, node.inputs[1], operand(node, 2), node.attributes.get_int("axis", 1))

    @property
    def dtype(self) -> ir.DataType | None:
        return self.value.dtype or (self.zero.dtype if self.zero else None)

    def scales(self, channels: int = 1) -> np.ndarray:
        scales = _for_each_channel(self.scale, "scale", channels, np.float32(1))
        require(scales.dtype == np.float32, "a scale is not float32")
        return scales

    def zeros(self, channels: int = 1) -> np.ndarray:
        return _for_each_channel(self.zero, "zero point", channels, np.int32(0)).astype(np.int32)

    def grid(self, *dtypes: ir.DataType) -> CodeGrid:
        """Its type has to be one of `dtypes`, by default uint8."""
        if (dtype := self.dtype) is None or dtype not in (dtypes or (UINT8,)):
            raise Declined(f"our kernels do not take its codes of the type {dtype}".lower())
        (scale,), (zero,) = self.scales(), self.zeros()
        require(LEAST_SCALE < scale < LARGEST_SCALE, "a scale is negative, or extreme")
        return CodeGrid(scale, int(zero), dtype)


def _for_each_channel(
    value: ir.Value | None, role: str, channels: int, default: np.generic
) -> np.ndarray:
    array = np.asarray(default) if value is None else fixed(value, role)
    wanted = "one" if channels == 1 else "one, or one for each channel"
    require(array.size == 1 or array.shape == (channels,), f"it has other {role}s than {wanted}")
    return np.broadcast_to(array.ravel(), channels)


def grid_of(node: ir.Node | None, *dtypes: ir.DataType) -> CodeGrid | None:
    """That of a Q or a DQ, if it has one."""
    if matches(node, "QuantizeLinear", "DequantizeLinear"):
        with suppress(Declined):
            return Codes.of(node).grid(*dtypes)
    return None
