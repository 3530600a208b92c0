"""Feed calibration data to a model."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from qonnx_runtime import QonnxError
from qonnx_runtime._errors import brief
from qonnx_torch._quantize.sites import Handler, handled_by

Forward = Callable[[Any, Any], object]


def peek(batches: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """The first batch, and all of them. A generator is read once."""
    # Iterating over a tensor would strip its batch axis.
    if isinstance(batches, torch.Tensor | Mapping):
        batches = [batches]
    try:
        iterator = iter(batches)
    except TypeError:
        raise QonnxError(
            f"Expected batches to be a list, a DataLoader or another iterable, but got a "
            f"{type(batches).__name__}."
        ) from None
    for first in iterator:
        return first, itertools.chain([first], iterator)
    raise QonnxError("batches is empty. Pass at least one batch of typical inputs.")


def run_batch(
    model: nn.Module, forward: Forward | None, handler: Handler, batch: Any, index: int = 0
) -> None:
    try:
        with torch.no_grad(), handled_by(handler):
            # A forward that works in place must not change the user's data.
            (forward or _call)(model, _cloned(batch))
    except QonnxError as error:
        raise QonnxError(f"On batch {index}, {error}") from error
    except Exception as error:
        raise QonnxError(
            f"The model failed on batch {index} ({brief(error)}). A batch is a tensor, a tuple of "
            "positional arguments or a dict of keywords. For anything else, such as (images, "
            "labels), pass forward=lambda model, batch: model(batch[0])."
        ) from error


def _call(model: nn.Module, batch: Any) -> object:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _cloned(batch: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, batch)
