"""The ways in which a weight may be cut into blocks that each have one scale."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qonnx_core.scheme.decoding import Decoding, Stored, reshaped, step

_USUAL_BLOCKS = (512, 256, 128, 64, 32, 16, 8)


@dataclass(frozen=True, eq=False)
class Layout:
    """The weight as a matrix: transposed by `axes`, cut into rows, its columns in `order`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    width: int
    # The number of neighbours in a row that share a scale. The last block may be short.
    block: int
    order: np.ndarray | None = None

    def matrix(self, weight: np.ndarray) -> np.ndarray:
        rows = weight.transpose(self.axes).reshape(-1, self.width)
        return rows if self.order is None else rows[:, self.order]

    def restored(self, matrix: Decoding) -> Decoding:
        x, moved = matrix, tuple(self.shape[axis] for axis in self.axes)
        if self.order is not None:
            x = step("Gather", x, Stored("order", np.argsort(self.order).astype(np.int32)), axis=1)
        if moved != (math.prod(moved) // self.width, self.width):
            x = reshaped(x, moved)
        if list(self.axes) != sorted(self.axes):
            x = step("Transpose", x, perm=np.argsort(self.axes).tolist())
        return x

    @property
    def scales(self) -> int:
        return math.prod(self.shape) // self.width * -(-self.width // self.block)


def layouts(
    shape: tuple[int, ...], sizes: Sequence[int], indices: Sequence[np.ndarray]
) -> list[Layout]:
    """Those with the fewest scales first.

    The hints come from how the weight was computed. `sizes` are the sizes of its operands, one of
    which may be the scales. `indices` are integer vectors, which may reorder an axis.
    """
    size, found = math.prod(shape), {}
    blocks = {*_USUAL_BLOCKS, *(size // n for n in sizes if n and size % n == 0)} - {1, 2, 3}
    straight = tuple(range(len(shape)))
    found[straight, size, size] = Layout(shape, straight, size, size)
    for axes, width in _rows(shape):
        for block in {width, *(block for block in blocks if block < width)} - {1, 2, 3}:
            found[axes, width, block] = Layout(shape, axes, width, block)
    # Blocks of the flattened weight, which run on from one row into the next.
    for block in blocks:
        if size % block == 0 and size // shape[0] % block:
            found[straight, block, block] = Layout(shape, straight, block, block)
    reordered = [
        Layout(shape, plain.axes, plain.width, plain.block, order)
        for vector in indices
        for order in _orders(vector)
        for plain in found.values()
        if plain.block < plain.width == len(order)
    ]
    return sorted([*found.values(), *reordered], key=lambda layout: layout.scales)


def _rows(shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each order of the axes, and the length of a row in it."""
    straight, size = tuple(range(len(shape))), math.prod(shape)
    yield straight, size // shape[0]
    yield straight, shape[-1]
    # A matrix with its inputs first, or a convolution's input channels.
    for axis in {len(shape) - 2, 1} - {len(shape) - 1}:
        yield (*straight[:axis], *straight[axis + 1 :], axis), shape[axis]
    if len(shape) > 2:
        yield (1, 0, *straight[2:]), size // shape[1]


def _orders(vector: np.ndarray) -> list[np.ndarray]:
    """It may give each column's group, as GPTQ's `g_idx` does, or be a permutation."""
    order, natural = np.argsort(vector, kind="stable"), np.arange(len(vector))
    if (order == natural).all():
        return []
    return [order, vector] if (vector[order] == natural).all() else [order]
