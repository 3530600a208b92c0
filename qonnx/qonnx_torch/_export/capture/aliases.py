"""Let a traced tensor take the place of a real one that gets written from the model's inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Aliases:
    def __init__(self) -> None:
        # These are keyed by id, and hold their tensor so that the id is not used again.
        self._views: dict[int, tuple[Tensor, Callable[[Tensor], Tensor], Tensor]] = {}
        self._successors: dict[int, tuple[Tensor, Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._successors)

    def note_views(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        base, several = args[0], isinstance(result, tuple | list)
        for index, view in enumerate(result if several else [result]):
            if isinstance(view, Tensor) and view is not base and _shares_memory(view, base):

                def again(new: Tensor, index: int = index) -> Tensor:
                    views = func(new, *args[1:], **kwargs)
                    return views[index] if several else views

                self._views[id(view)] = view, again, base

    def base_of(self, tensor: Tensor) -> Tensor:
        while id(tensor) in self._views:
            tensor = self._views[id(tensor)][2]
        return tensor

    def same_view(self, tensor: Tensor, new_base: Tensor) -> Tensor:
        if id(tensor) not in self._views:
            return new_base
        _, again, base = self._views[id(tensor)]
        return again(self.same_view(base, new_base))

    def replace(self, tensor: Tensor, successor: Tensor) -> None:
        self._successors[id(tensor)] = tensor, successor

    def current(self, tensor: Tensor) -> Tensor:
        """`tensor`, its successor, or the same view of its base's successor."""
        if id(tensor) in self._successors:
            return self._successors[id(tensor)][1]
        if id(tensor) in self._views:
            _, again, base = self._views[id(tensor)]
            if (current := self.current(base)) is not base:
                return again(current)
        return tensor


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided or b.layout != torch.strided or not a.numel():
        return False
    return a.untyped_storage() is b.untyped_storage()
