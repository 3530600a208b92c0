"""A uniform quantizer, as plain numbers."""

import enum
import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qonnx_core.scheme.elements import Element

_ARRAYS = ("scale", "offset", "level_scale", "level_offset")


class Rounding(enum.StrEnum):
    FLOOR = "floor"
    HALF_UP = "half_up"
    HALF_EVEN = "half_even"


@dataclass(frozen=True, eq=False)
class Grid:
    """Thresholds and levels, computed in float32 in this order:

        k = clip(rounding((x - offset) / scale), qmin, qmax)
        y = k * level_scale + level_offset

    A code is `k - qmin`, so codes start at 0. The arrays have shape `()`, or one value for each
    channel along `axis`. With `block`, they have the tensor's rank, and each of their values serves
    that many neighbours along `axis`.
    """

    scale: np.ndarray
    offset: np.ndarray
    rounding: Rounding
    qmin: int
    qmax: int
    level_scale: np.ndarray
    level_offset: np.ndarray
    axis: int | None = None
    block: int = 0
    # If set, `y = (code - code_offset) * level_scale`, as in a DQ. Only the last bits differ.
    code_offset: np.ndarray | None = None
    # If set, `k` is one of its values and no whole number, and a code is that value's index.
    element: Element | None = None
    # Read from a file, a weight's grid with many scales has this hash in place of its numbers.
    digest: str = ""

    @classmethod
    def of_scale(
        cls, scale: np.ndarray | float, qmin: int, qmax: int, axis: int | None = None
    ) -> "Grid":
        """ONNX's own quantizer: whole multiples of `scale`, with ties rounded to even."""
        scale = np.asarray(scale, np.float32)
        zero = np.zeros_like(scale)
        return cls(scale, zero, Rounding.HALF_EVEN, qmin, qmax, scale, zero, axis)

    @classmethod
    def of_element(cls, element: Element, scale: float, level_scale: float) -> "Grid":
        step, level, zero = (np.array(x, np.float32) for x in (scale, level_scale, 0))
        largest = len(element.values) - 1
        return cls(step, zero, Rounding.HALF_EVEN, 0, largest, level, zero, element=element)

    @property
    def max_code(self) -> int:
        return self.qmax - self.qmin

    @property
    def code_type(self) -> type[np.unsignedinteger]:
        return np.uint8 if self.max_code < 256 else np.uint16

    @property
    def zero_codes(self) -> np.ndarray | None:
        """For each channel the code, whole or half, at which the level is 0, if all have one."""
        steps = -self.level_offset.astype(np.float64) / self.level_scale
        nearest = np.rint(2 * steps) / 2
        # As far as the float32 roundings behind the scale and the offset can move it.
        if (np.abs(steps - nearest) > 2.0**-22 * np.abs(nearest)).any():
            return None
        return np.asarray(nearest - self.qmin)

    @property
    def zero_point(self) -> int | None:
        """The code whose level is 0 in every channel, if there is one."""
        if (codes := self.zero_codes) is None or (codes != codes.flat[0]).any():
            return None
        code = float(codes.flat[0])
        return int(code) if code % 1 == 0 and 0 <= code <= self.max_code else None

    def along_axis(self, array: np.ndarray, rank: int) -> np.ndarray:
        """One of the arrays, shaped to broadcast against a tensor of this rank."""
        if self.axis is None:
            return array
        return array.reshape(-1, *[1] * (rank - 1 - self.axis))

    def spread(self, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """As `along_axis`, but also for blocks, of which the last may be short."""
        if not self.block or self.axis is None:
            return self.along_axis(array, len(shape))
        return array.take(np.arange(shape[self.axis]) // self.block, self.axis)

    def positions(self, x: np.ndarray) -> np.ndarray:
        """Where `x` lies, in steps, before rounding."""
        with np.errstate(over="ignore"):
            return self._shifted_and_scaled(x, self.offset, np.divide, self.scale)

    def _shifted_and_scaled(
        self, x: np.ndarray, shift: np.ndarray, scaled: np.ufunc, scale: np.ndarray
    ) -> np.ndarray:
        """Whole blocks become an axis, so that no array is spread to the size of a weight."""
        shape, axis = x.shape, self.axis or 0
        if self.block and shape[axis] % self.block == 0:
            x = x.reshape(*shape[:axis], shape[axis] // self.block, self.block, *shape[axis + 1 :])
            shift, scale = (np.expand_dims(array, axis + 1) for array in (shift, scale))
        else:
            shift, scale = self.spread(shift, shape), self.spread(scale, shape)
        result = np.asarray(x - shift)
        if not self.block:
            return scaled(result, scale)
        return scaled(result, scale, out=result).reshape(shape)

    def codes(self, x: np.ndarray) -> np.ndarray:
        return self.codes_at(self.positions(x))

    def codes_at(self, steps: np.ndarray) -> np.ndarray:
        if self.element is not None:
            return self.element.codes(steps)
        if self.rounding is Rounding.HALF_UP:
            steps = steps + np.float32(0.5)
        whole = np.asarray(
            np.rint(steps) if self.rounding is Rounding.HALF_EVEN else np.floor(steps)
        )
        np.subtract(whole.clip(self.qmin, self.qmax, out=whole), self.qmin, out=whole)
        return whole.astype(self.code_type)

    def levels(self, codes: np.ndarray) -> np.ndarray:
        if self.code_offset is not None:
            steps = codes if codes.itemsize < 4 else codes.astype(np.float32)
            shift = self.code_offset.astype(np.float32, copy=False)
            return np.asarray(self._shifted_and_scaled(steps, shift, np.multiply, self.level_scale))
        k = (
            self.element.values[codes]
            if self.element
            else codes.astype(np.float32) + np.float32(self.qmin)
        )
        scale, offset = (self.spread(a, k.shape) for a in (self.level_scale, self.level_offset))
        return np.asarray(k * scale + offset)

    def matches(self, other: "Grid") -> bool:
        is_brief = bool(self.digest or other.digest)
        mine, theirs = ((x.brief() if is_brief else x).to_json() for x in (self, other))
        # Before version 3 of the metadata, there was no hash.
        digests = {mine.pop("digest", ""), theirs.pop("digest", "")} - {""}
        return mine == theirs and len(digests) < 2

    def brief(self) -> "Grid":
        """With a hash in place of the numbers for each channel, which a file holds already."""
        if self.axis is None or self.block:
            return self
        hashed = hashlib.sha256(f"{self.rounding} {self.qmin} {self.axis}".encode())
        for array in (getattr(self, name).astype("<f4").ravel() + 0 for name in _ARRAYS):
            hashed.update(array[: 1 if (array == array[0]).all() else None].tobytes())
        return replace(Grid.of_scale(1, 0, self.max_code), digest=hashed.hexdigest()[:12])

    def to_json(self) -> dict[str, Any]:
        if self.block:
            # A number for each block would make the metadata as large as the weight.
            numbers = np.stack([self.level_scale, self.level_offset + 0]).astype("<f4")
            digest = hashlib.sha256(numbers.tobytes()).hexdigest()[:12]
            return Grid.of_scale(1, 0, self.max_code).to_json() | {"digest": digest}
        fields = {"rounding": str(self.rounding), "qmin": self.qmin, "qmax": self.qmax}
        arrays = {name: _to_numbers(getattr(self, name)) for name in _ARRAYS}
        if arrays["level_scale"] == arrays["scale"]:
            del arrays["level_scale"]
        return {**fields, "axis": self.axis, **arrays} | (
            {"digest": self.digest} if self.digest else {}
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Grid":
        data = {"level_scale": data["scale"], **data}
        arrays: Any = np.broadcast_arrays(*(np.array(data[name], np.float32) for name in _ARRAYS))
        return cls(
            rounding=Rounding(data["rounding"]),
            qmin=int(data["qmin"]),
            qmax=int(data["qmax"]),
            axis=data["axis"],
            digest=str(data.get("digest", "")),
            **dict(zip(_ARRAYS, arrays, strict=True)),
        )


def _to_numbers(array: np.ndarray) -> float | list[float]:
    # The shortest decimal that reads back as the same float32.
    numbers = [float(str(number)) for number in array.flat]
    return numbers[0] if len(set(numbers)) == 1 else numbers
