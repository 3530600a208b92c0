"""Run a user's model in eval mode, and find the tensors in what it returns."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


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


def floats_in(result: Any) -> dict[str, Tensor]:
    return {name: y for name, y in tensors_in(result) if y.is_floating_point()}


def tensors_in(result: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(result, Tensor):
        if not result.is_complex():
            yield name or "output", result
    elif isinstance(result, Mapping):
        parts = result.items()
    elif dataclasses.is_dataclass(result):
        parts = ((field.name, getattr(result, field.name)) for field in dataclasses.fields(result))
    elif isinstance(result, tuple | list):
        parts = zip(getattr(result, "_fields", itertools.count()), result, strict=False)
    for key, part in parts:
        is_index = isinstance(key, int)
        yield from tensors_in(part, f"{name or 'output'}[{key}]" if name or is_index else str(key))
