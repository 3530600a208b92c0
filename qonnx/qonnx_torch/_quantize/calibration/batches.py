"""Feed calibration data to a model, reading it once and keeping only its start."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qonnx_core.errors import QonnxError, brief
from qonnx_torch._quantize.interception.sites import Handler, handled_by

Forward = Callable[[Any, Any], object]
# A batch, after its index.
Batch = tuple[int, Any]
Item = TypeVar("Item")

# The sample, for the steps that need a second look, ends at either limit.
_SAMPLE_BATCHES, _SAMPLE_BYTES = 32, 96 * 2**20
# From this many batches on, those on which the outputs are measured are kept from GPTQ.
_ENOUGH_TO_HOLD_OUT = 6


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        if any(training for _, training in modes):
            model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


class Batches:
    def __init__(self, batches: Iterable[Any], forward: Forward | None, verbose: bool) -> None:
        self._forward, self._verbose = forward or _call, verbose
        # Iterating over a tensor would strip its batch axis.
        if isinstance(batches, torch.Tensor | Mapping):
            batches = [batches]
        try:
            self._rest = enumerate(batches)
        except TypeError:
            raise QonnxError(
                f"Expected batches to be a list, a DataLoader or another iterable, but got a "
                f"{type(batches).__name__}."
            ) from None
        self._total = _length(batches)
        self.sample: list[Batch] = []
        self.count = size = 0
        for index, batch in self._rest:
            # A loader may write its next batch into the same memory.
            self.sample.append((index, _cloned(batch)))
            size += sum(x.nbytes for x in tree_leaves(batch) if isinstance(x, torch.Tensor))
            if len(self.sample) == _SAMPLE_BATCHES or size >= _SAMPLE_BYTES:
                break
        if not self.sample:
            raise QonnxError("batches is empty. Pass at least one batch of typical inputs.")
        measured = max(2, len(self.sample) // 8)
        self.for_measuring = self.sample[-measured:]
        holds_out = len(self.sample) >= _ENOUGH_TO_HOLD_OUT
        self.for_fitting = self.sample[:-measured] if holds_out else self.sample

    def all(self, label: str) -> Iterator[Batch]:
        """From the second time on, only the sample is left."""
        total, self._total = self._total, len(self.sample)
        for batch in self.shown(itertools.chain(self.sample, self._rest), label, total):
            self.count = batch[0] + 1
            yield batch

    def shown(self, items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
        """With a progress bar, on a terminal."""
        console = Console(stderr=True)
        if not self._verbose or not (console.is_terminal or console.is_jupyter):
            return items
        return track(items, label, total=total, console=console, transient=True)

    def run(self, model: nn.Module, batch: Batch, handler: Handler) -> dict[str, Tensor]:
        """The float tensors that `forward` returns, by name."""
        index, data = batch
        try:
            with in_eval_mode(model), torch.no_grad(), handled_by(handler):
                # A forward that works in place must not change the user's data.
                return dict(floats_in(self._forward(model, _cloned(data))))
        except QonnxError as error:
            raise QonnxError(f"On batch {index}, {error}") from error
        except Exception as error:
            raise QonnxError(
                f"The model failed on batch {index} ({brief(error)}). A batch is a tensor, a tuple "
                "of positional arguments or a dict of keywords. For anything else, such as "
                "(images, labels), pass forward=lambda model, batch: model(batch[0])."
            ) from error


def floats_in(result: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(result, Tensor):
        if result.is_floating_point():
            yield name or "output", result
    elif isinstance(result, Mapping):
        parts = result.items()
    elif dataclasses.is_dataclass(result):
        parts = ((field.name, getattr(result, field.name)) for field in dataclasses.fields(result))
    elif isinstance(result, tuple | list):
        parts = zip(getattr(result, "_fields", itertools.count()), result, strict=False)
    for key, part in parts:
        is_index = isinstance(key, int)
        yield from floats_in(part, f"{name or 'output'}[{key}]" if name or is_index else str(key))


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
