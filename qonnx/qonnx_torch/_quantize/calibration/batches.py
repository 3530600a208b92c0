"""Feed calibration data to a model, reading it once and keeping only its start."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qonnx_core.errors import QonnxError, brief
from qonnx_torch._quantize.interception.sites import Handler, handled_by

Forward = Callable[[Any, Any], object]

# The sample, for the steps that need a second look, ends at either limit.
_SAMPLE_BATCHES, _SAMPLE_BYTES = 16, 2**26


class Batches:
    def __init__(
        self, model: nn.Module, batches: Iterable[Any], forward: Forward | None, verbose: bool
    ) -> None:
        self._model, self._forward, self._verbose = model, forward or _call, verbose
        # Iterating over a tensor would strip its batch axis.
        if isinstance(batches, torch.Tensor | Mapping):
            batches = [batches]
        try:
            self._rest = iter(batches)
        except TypeError:
            raise QonnxError(
                f"Expected batches to be a list, a DataLoader or another iterable, but got a "
                f"{type(batches).__name__}."
            ) from None
        self._total = _length(batches)
        self._sample: list[Any] = []
        self.count = size = 0
        for batch in self._rest:
            # A loader may write its next batch into the same memory.
            self._sample.append(batch := _cloned(batch))
            size += sum(x.nbytes for x in tree_leaves(batch) if isinstance(x, torch.Tensor))
            if len(self._sample) == _SAMPLE_BATCHES or size >= _SAMPLE_BYTES:
                break
        if not self._sample:
            raise QonnxError("batches is empty. Pass at least one batch of typical inputs.")

    def run_first(self, handler: Handler) -> None:
        self._run(self._sample[0], 0, handler)

    def run_sample(self, label: str, handler: Handler) -> None:
        for index, batch in enumerate(self._shown(self._sample, label, len(self._sample))):
            self._run(batch, index, handler)

    def run_few(self, handler: Handler) -> list[Tensor]:
        """The float outputs on the end of the sample."""
        few = list(enumerate(self._sample))[-2:]
        return [y for index, batch in few for y in self._run(batch, index, handler)]

    def each(self) -> Iterator[Callable[[Handler], list[Tensor]]]:
        """For every batch, a function that gives its float outputs. This can be done once."""
        batches = itertools.chain(self._sample, self._rest)
        for index, batch in enumerate(self._shown(batches, "Calibrating", self._total)):
            self.count = index + 1
            yield functools.partial(self._run, batch, index)

    def _shown(self, batches: Iterable[Any], label: str, total: int | None) -> Iterable[Any]:
        console = Console(stderr=True)
        if not self._verbose or not (console.is_terminal or console.is_jupyter):
            return batches
        return track(batches, label, total=total, console=console, transient=True)

    def _run(self, batch: Any, index: int, handler: Handler) -> list[Tensor]:
        try:
            with torch.no_grad(), handled_by(handler):
                # A forward that works in place must not change the user's data.
                return _floats_in(self._forward(self._model, _cloned(batch)))
        except QonnxError as error:
            raise QonnxError(f"On batch {index}, {error}") from error
        except Exception as error:
            raise QonnxError(
                f"The model failed on batch {index} ({brief(error)}). A batch is a tensor, a tuple "
                "of positional arguments or a dict of keywords. For anything else, such as "
                "(images, labels), pass forward=lambda model, batch: model(batch[0])."
            ) from error


def _floats_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result.float()] if result.is_floating_point() else []
    if isinstance(result, Mapping):
        result = list(result.values())
    elif dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    return (
        [y for item in result for y in _floats_in(item)] if isinstance(result, tuple | list) else []
    )


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _call(model: nn.Module, batch: Any) -> object:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _cloned(batch: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, batch)
