"""Calibration batches: read once, with only their start kept in memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Generic, TypeVar

from rich.console import Console
from rich.progress import track

from qonnx_core.algorithms.calibration import Data
from qonnx_core.errors import QonnxError

Batch = TypeVar("Batch")
Item = TypeVar("Item")

# The sample, for the steps that need a second look, ends at either limit.
_SAMPLE_BATCHES, _SAMPLE_BYTES = 32, 96 * 2**20
# From this many batches on, those on which the outputs are measured are kept from GPTQ.
_ENOUGH_TO_HOLD_OUT = 3


class CalibrationData(Generic[Batch]):
    """Each batch comes after its index."""

    def __init__(
        self,
        batches: Iterable[Batch],
        copy: Callable[[Batch], Batch],
        size_of: Callable[[Batch], int],
        verbose: bool,
    ) -> None:
        self._rest, self._total, self._verbose = enumerate(batches), _length(batches), verbose
        self.sample: list[tuple[int, Batch]] = []
        self.count = size = 0
        for index, batch in self._rest:
            # A loader may write its next batch into the same memory.
            self.sample.append((index, copy(batch)))
            size += size_of(batch)
            if len(self.sample) == _SAMPLE_BATCHES or size >= _SAMPLE_BYTES:
                break
        if not self.sample:
            raise QonnxError("batches is empty. Pass at least one batch of typical inputs.")
        self.holds_out = len(self.sample) >= _ENOUGH_TO_HOLD_OUT
        is_short = self.holds_out and len(self.sample) < 2 * _ENOUGH_TO_HOLD_OUT
        measured = 1 if is_short else max(2, len(self.sample) // 8)
        self.for_measuring = self.sample[-measured:]
        self.for_fitting = self.sample[:-measured] if self.holds_out else self.sample

    def all(self, label: str) -> Iterator[tuple[int, Batch]]:
        """From the second time on, only the sample is left."""
        total, self._total = self._total, len(self.sample)
        for batch in self.shown(itertools.chain(self.sample, self._rest), label, total):
            self.count = batch[0] + 1
            yield batch

    def chosen(self, data: Data, label: str) -> Iterable[tuple[int, Batch]]:
        if data is Data.ALL:
            return self.all(label)
        return self.shown(self.sample, label) if data is Data.SAMPLE else self.sample[:1]

    def shown(self, items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
        """With a progress bar, on a terminal."""
        console = Console(stderr=True)
        if not self._verbose or not (console.is_terminal or console.is_jupyter):
            return items
        return track(items, label, total=total, console=console, transient=True)


def _length(batches: Iterable[object]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None
