"""Describe a tensor as channels taken from images of codes, each code mapped to a value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.matching.substitute import IDENTITY

# A longer last axis is more likely one of time, and a row of levels for each place would be large.
_MOST_CHANNELS = 8192


class Piece(NamedTuple):
    # uint8, with the channels last.
    image: ir.Value
    channels: int
    table: np.ndarray


@dataclass(frozen=True)
class View:
    rank: int
    is_last: bool
    pieces: tuple[Piece, ...]
    # For each channel, one of the joined pieces', or -1 - code for a constant.
    sources: np.ndarray
    # What each code stands for, after its piece's table: one row, or one for each channel.
    levels: np.ndarray
    # The tensors that it was derived from.
    parents: tuple[ir.Value, ...] = ()

    @staticmethod
    def of(image: ir.Value) -> "View | None":
        sizes = sizes_of(image) or ()
        if image.dtype != ir.DataType.UINT8 or len(sizes) not in (3, 4):
            return None
        if not isinstance(channels := sizes[-1], int) or not 0 < channels <= _MOST_CHANNELS:
            return None
        return View.whole(image, len(sizes), channels)

    @staticmethod
    def whole(image: ir.Value, rank: int, channels: int, is_last: bool = True) -> "View":
        piece = Piece(image, channels, IDENTITY)
        return View(rank, is_last, (piece,), np.arange(channels), IDENTITY[None])

    @property
    def axis(self) -> int:
        return self.rank - 1 if self.is_last else 1

    @property
    def has_plain_codes(self) -> bool:
        return self.levels.dtype == np.uint8 and np.array_equal(self.levels, IDENTITY[None])

    @property
    def is_in_place(self) -> bool:
        """Whether it has all channels of one image, in their order."""
        whole = np.arange(self.pieces[0].channels)
        return len(self.pieces) == 1 and np.array_equal(self.sources, whole)

    def each_level(self) -> np.ndarray:
        return np.broadcast_to(self.levels, (len(self.sources), 256))

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "View":
        with np.errstate(all="ignore"):
            return replace(self, levels=function(self.levels))._settled()

    def taken(self, channels: np.ndarray) -> "View":
        levels = self.levels if len(self.levels) == 1 else self.levels[channels]
        return replace(self, sources=self.sources[channels], levels=levels)

    def filled(self, count: int, value: np.ndarray) -> "View":
        """That many constant channels, to be joined to this view."""
        levels = np.full((1, 256), value, self.levels.dtype)
        return replace(self, pieces=(), sources=np.full(count, -1), levels=levels)._settled()

    def _settled(self) -> "View":
        """Codes that depend on the piece alone, and not on the channel, go into its table."""
        if self.levels.dtype != np.uint8:
            return self
        pieces, first = [], 0
        for piece in self.pieces:
            rows = self.levels
            if len(rows) > 1:
                rows = rows[(self.sources >= first) & (self.sources < first + piece.channels)]
            if (rows != rows[:1]).any():
                return self
            pieces.append(piece._replace(table=rows[0][piece.table]) if len(rows) else piece)
            first += piece.channels
        sources, fixed = self.sources.copy(), np.flatnonzero(self.sources < 0)
        sources[fixed] = -1 - self.each_level()[fixed, -1 - sources[fixed]].astype(np.int64)
        return replace(self, pieces=tuple(pieces), sources=sources, levels=IDENTITY[None])


def joined(views: Sequence[View]) -> View:
    pieces: list[Piece] = []
    sources = []
    for view in views:
        first = sum(piece.channels for piece in pieces)
        sources.append(np.where(view.sources < 0, view.sources, view.sources + first))
        pieces += view.pieces
    levels = views[0].levels
    if len(levels) > 1 or any(not np.array_equal(view.levels, levels) for view in views):
        levels = np.concatenate([view.each_level() for view in views])
    return replace(views[0], pieces=tuple(pieces), sources=np.concatenate(sources), levels=levels)
