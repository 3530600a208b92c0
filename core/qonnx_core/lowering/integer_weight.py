"""A weight as integers and scales, and the changes that keep its codes."""

from dataclasses import dataclass

import numpy as np

from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.quantizers import WeightQuantizer
from qonnx_core.scheme.saturation import INT16_MAX, largest_pairs, overflows_on_arm

# Leaves the other half of int32 to the sum of products.
LARGEST_BIAS = 2**30


@dataclass
class IntegerWeight:
    """`weight = (multiplier * codes + shift) * scale + offset`, all four along `axis`."""

    codes: np.ndarray
    multiplier: np.ndarray
    shift: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    axis: int
    values: np.ndarray
    # Each value is stored as two that add up to it, side by side along axis 2.
    is_split: bool = False
    # If set, each channel's values are too high by this. Only `write_integer_sums` takes such.
    zero_points: np.ndarray | None = None

    @classmethod
    def of(cls, quantizer: WeightQuantizer, axis: int) -> "IntegerWeight":
        """Without an offset if the grid allows, since integer kernels take none."""
        grid, codes = quantizer.grid, np.atleast_1d(quantizer.codes)
        scale = np.ravel(grid.level_scale).astype(np.float64)
        if (zero := grid.zero_codes) is not None:
            # A grid without zero is the odd integers, at half the scale.
            multiplier = np.array([2 if (zero % 1).any() else 1])
            shift = (-multiplier * np.ravel(zero)).astype(np.int64)
            weight = cls._make(codes, multiplier, shift, scale / multiplier, 0 * scale, axis)
            if _span(weight.values) <= np.iinfo(grid.code_type).max:
                return weight
        return cls.with_offset(grid, codes, axis)

    @classmethod
    def as_split_weight(
        cls, quantizer: WeightQuantizer, gain: np.ndarray | None
    ) -> "IntegerWeight | None":
        grid, zero = quantizer.grid, quantizer.grid.zero_codes
        if zero is None or (zero % 1).any():
            return None
        scale, shift = np.ravel(grid.level_scale).astype(np.float64), -np.ravel(zero).astype(int)
        weight = cls._make(quantizer.codes, np.array([1]), shift, scale, 0 * scale, 0)
        if gain is not None:
            weight.multiply(gain)
        # The halves of 255 and -255 would not fit one type together.
        sign = np.where(weight.rows.min(axis=1) < -254, -1, 1)
        weight._times(sign)
        weight.scale, weight.is_split = weight.scale * sign, True
        return weight if weight.suits_integer_kernels else None

    @classmethod
    def with_offset(cls, grid: Grid, codes: np.ndarray, axis: int) -> "IntegerWeight":
        scale, offset = (
            np.ravel(a).astype(np.float64) for a in (grid.level_scale, grid.level_offset)
        )
        return cls._make(codes, np.array([1]), np.array([grid.qmin]), scale, offset, axis)

    @classmethod
    def of_codes(cls, grid: Grid, codes: np.ndarray, axis: int) -> "IntegerWeight":
        scale = np.ravel(grid.level_scale).astype(np.float64)
        return cls._make(codes, np.array([1]), np.array([0]), scale, 0 * scale, axis)

    @classmethod
    def _make(
        cls,
        codes: np.ndarray,
        multiplier: np.ndarray,
        shift: np.ndarray,
        scale: np.ndarray,
        offset: np.ndarray,
        axis: int,
    ) -> "IntegerWeight":
        weight = cls(codes, multiplier, shift, scale, offset, axis, codes)
        weight.values = codes * weight.along_axis(multiplier, np.int32) + weight.along_axis(
            shift, np.int32
        )
        return weight

    def along_axis(self, array: np.ndarray, dtype: type) -> np.ndarray:
        return array.astype(dtype).reshape(-1, *[1] * (self.codes.ndim - 1 - self.axis))

    @property
    def rows(self) -> np.ndarray:
        return np.moveaxis(self.values, self.axis, 0).reshape(self.values.shape[self.axis], -1)

    @property
    def centred(self) -> np.ndarray:
        zeros = self.zero_points
        return self.values if zeros is None else self.values - self.along_axis(zeros, np.int32)

    @property
    def stored_values(self) -> np.ndarray:
        if not self.is_split:
            return self.values
        lower, shape = self.values >> 1, self.values.shape
        return np.stack([lower, self.values - lower], 3).reshape(*shape[:2], -1, *shape[3:])

    @property
    def suits_integer_kernels(self) -> bool:
        return _span(self.stored_values) <= 255 and not self.offset.any()

    def multiply(self, gain: np.ndarray) -> None:
        """Fold a factor for each channel into the scale, never into the codes."""
        sign = np.sign(gain).astype(np.int64)
        if not _is_int8(self.values * self.along_axis(sign, np.int32)):
            # -128 has no negative, so such a weight gets negative scales.
            sign = np.abs(sign)
        self._times(sign)
        self.offset = self.offset * gain
        self.scale = self.scale * np.where(sign == 0, 1, gain * sign)
        # A scale that float32 cannot hold belongs to a channel that adds nothing.
        if (vanishes := np.abs(self.scale) < 2.0**-100).any():
            self._times(np.where(vanishes, 0, 1))
            self.scale = np.where(vanishes, 2.0**-100, self.scale)

    def saturates(self, max_code: int) -> bool:
        """Whether two products with input codes up to `max_code` can overflow 16 bits."""
        return max_code * int(self._largest_pairs().max()) > INT16_MAX

    def overflows_on_arm(self) -> bool:
        rows = np.moveaxis(self.stored_values, self.axis, 0)
        return _is_int8(rows) and overflows_on_arm(rows.reshape(len(rows), -1))

    def refine(self, max_code: int) -> None:
        """Use the spare bits of a low-bit weight for a finer scale, which the bias shares."""
        largest, pairs = (
            np.abs(self.rows).max(axis=1).clip(min=1),
            self._largest_pairs().clip(min=1),
        )
        room = np.minimum(127 // largest, INT16_MAX // (max_code * pairs)).clip(min=1)
        if self.scale.size == 1:
            room = room.min(keepdims=True)
        factor = 2 ** np.log2(room).astype(np.int64)
        self._times(factor)
        self.scale = self.scale / factor

    def make_room_for(self, bias: np.ndarray, input_scale: float) -> None:
        """Coarsen each channel whose bias would overflow int32. Its weights barely count."""
        self.coarsen(np.abs(bias) / (input_scale * LARGEST_BIAS))

    def coarsen(self, least_scale: np.ndarray | float) -> None:
        """Round each channel whose scale is below that again."""
        if (is_fine := least_scale > np.abs(self.scale)).any():
            scale = np.where(is_fine, np.copysign(least_scale, self.scale), self.scale)
            shrunk = np.rint(self.values * self.along_axis(self.scale / scale, np.float64))
            self.values, self.scale = shrunk.astype(np.int32), scale
            self.multiplier = np.where(is_fine, 0, self.multiplier)

    def container(self, unsigned: bool) -> tuple[type[np.integer], int]:
        """The narrowest type that holds the values, and the zero point that they need in it."""
        values = self.stored_values
        low, high = min(int(values.min()), 0), max(int(values.max()), 0)
        signed_type, unsigned_type = (
            (np.int8, np.uint8) if high - low <= 255 else (np.int16, np.uint16)
        )
        limits = np.iinfo(signed_type)
        if limits.min <= low and high <= limits.max:
            return (unsigned_type, -limits.min) if unsigned else (signed_type, 0)
        return unsigned_type, -low

    def _times(self, factor: np.ndarray) -> None:
        self.values = self.values * self.along_axis(factor, np.int32)
        self.multiplier, self.shift = self.multiplier * factor, self.shift * factor

    def _largest_pairs(self) -> np.ndarray:
        return largest_pairs(self.rows)


def _span(values: np.ndarray) -> int:
    return max(int(values.max()), 0) - min(int(values.min()), 0)


def _is_int8(values: np.ndarray) -> bool:
    return bool(values.min() >= -128 and values.max() <= 127)
