"""Calibration batches: read once, with two samples of them kept, each spread over all the data."""

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from qonnx_core.errors import QonnxError
from qonnx_core.progress import Item, with_progress

Batch = TypeVar("Batch")

# The most batches and bytes: of the sample for a second look, and of those that are held out.
_SAMPLE_LIMITS, _HELD_OUT_LIMITS = (32, 96 * 2**20), (16, 32 * 2**20)
_HELD_OUT_SHARE = 1 / 4
# Gradients overfit on a sample that suffices for statistics, so theirs is this many times as large.
ROOM_TO_LEARN = 5


def _lot(index: int) -> float:
    """From 0 to 1. The batches whose lots lie in any one interval are spread evenly.

    Steps of the golden ratio never fall into step with data that repeats. The start lets the third
    batch be the first that is held out.
    """
    return (0.8 + index * 0.6180339887498949) % 1


class CalibrationData(ABC, Generic[Batch]):
    """Each batch comes after its index."""

    def __init__(self, batches: Iterable[Batch], verbose: bool, total: int = 0) -> None:
        # How many times its usual size the sample may have.
        self.room = 1
        self._verbose, self._total = verbose, total or _length(batches)
        self._rest = enumerate(batches)
        if (first := next(self._rest, None)) is None:
            raise QonnxError("batches is empty. Pass at least one batch of typical inputs.")
        self.first = self._copied(first)
        # These are complete once `to_fit` has been read.
        self.count = 0
        self.sample: list[tuple[int, Batch]] = []
        self.held_out: list[tuple[int, Batch]] = []
        self._values: dict[int, set[object]] = {}

    @abstractmethod
    def arrays(self, batch: Batch) -> list[Any]:
        """The framework's tensors in it."""

    @abstractmethod
    def copy(self, batch: Batch, part: Callable[[Any], Any] = lambda x: x) -> Batch:
        """With a copy of that part of each tensor."""

    def all(self, label: str) -> Iterator[tuple[int, Batch]]:
        """This can be read once."""
        for batch in self.shown(itertools.chain([self.first], self._rest), label, self._total):
            self.count += 1
            yield batch

    def to_fit(self) -> Iterator[tuple[int, Batch]]:
        """All but those that are held out for measuring. This can be read once, too."""
        for batch in self.all("Calibrating"):
            self._note_values(batch[1])
            if _lot(batch[0]) < _HELD_OUT_SHARE:
                yield from self._keep(batch, self.held_out, *_HELD_OUT_LIMITS)
            else:
                self._keep(batch, self.sample, *(self.room * limit for limit in _SAMPLE_LIMITS))
                yield batch

    @property
    def to_measure(self) -> list[tuple[int, Batch]]:
        return self.held_out or self.sample

    @property
    def spread_sample(self) -> list[tuple[int, Batch]]:
        """The sample, in an order of which any start is spread over all the data."""
        return sorted(self.sample, key=lambda batch: _lot(batch[0]))

    @property
    def is_blank(self) -> bool:
        """Whether no input ever has two different values."""
        return bool(self._values) and all(len(values) < 2 for values in self._values.values())

    def pieces(self, rows: int) -> Iterator[tuple[int, Batch]]:
        """The sample, cut along the first axis: each batch's first rows, then its next ones."""
        for start in itertools.count(0, rows):
            longer = [each for each in self.spread_sample if self.rows_in(each[1]) > start]
            if not longer:
                return
            part = operator.itemgetter(slice(start, start + rows))
            yield from ((index, self.copy(batch, part)) for index, batch in longer)

    def rows_in(self, batch: Batch) -> int:
        """0 unless all its tensors have the same first axis."""
        sizes = {len(x) if x.ndim else 0 for x in self.arrays(batch)}
        return sizes.pop() if len(sizes) == 1 else 0

    def shown(self, items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
        return with_progress(items, label, total or _length(items)) if self._verbose else items

    def _copied(self, batch: tuple[int, Batch]) -> tuple[int, Batch]:
        # A loader may write its next batch into the same memory.
        return batch[0], self.copy(batch[1])

    def _keep(
        self, batch: tuple[int, Batch], kept: list[tuple[int, Batch]], count: int, size: int
    ) -> list[tuple[int, Batch]]:
        """Add it to `kept`, and return those that have to make room."""
        kept.append(self._copied(batch))
        sizes = {index: sum(x.nbytes for x in self.arrays(each)) for index, each in kept}
        while len(sizes) > 1 and (len(sizes) > count or sum(sizes.values()) > size):
            del sizes[max(sizes, key=_lot)]
        dropped = [each for each in kept if each[0] not in sizes]
        kept[:] = [each for each in kept if each[0] in sizes]
        return dropped

    def _note_values(self, batch: Batch) -> None:
        for place, x in enumerate(self.arrays(batch)):
            values = self._values.setdefault(place, set())
            if len(values) < 2 and 0 not in x.shape:
                first = x[(0,) * x.ndim]
                values.add(first.item())
                if (x != first).any():
                    values.add("others")


def _length(items: Iterable[object]) -> int | None:
    # A DataLoader over a stream has a `__len__` that fails, which this turns into 0.
    return operator.length_hint(items) or None
