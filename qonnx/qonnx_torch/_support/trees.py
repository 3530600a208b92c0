"""Look at the tensors among a call's arguments, faster than PyTorch's general pytrees do."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from qonnx_torch._support.torch_internals import is_traced


def as_dicts(tree: Any) -> Any:
    """PyTorch's pytrees do not look into other mappings, such as a tokenizer's `UserDict`."""

    def opened(mapping: Mapping[Any, Any]) -> Any:
        items = as_dicts(dict(mapping))
        return items if isinstance(mapping, UserDict) or [*tensors_in(items)] else mapping

    return tree_map_only(Mapping, opened, tree)


def in_classes_of(original: Any, tree: Any) -> Any:
    """Undo `as_dicts(original)`, with the leaves of `tree`."""

    def restored(old: Any, new: Any) -> Any:
        if not isinstance(old, Mapping) or new is old:
            return new
        items = in_classes_of(dict(old), new)
        if not isinstance(old, UserDict):
            return _with_items(old, items)
        batch = copy.copy(old)
        batch.data = items
        return batch

    return tree_map(restored, original, tree)


def _with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Mapping[Any, Any]:
    """A copy that holds these values, wherever its class keeps them. Failing that, the dict."""
    try:
        clone = copy.deepcopy(mapping, {id(mapping[key]): value for key, value in items.items()})
        return clone if all(clone[key] is value for key, value in items.items()) else items
    except Exception:
        return items


def any_traced(tree: Any) -> bool:
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    elif isinstance(tree, dict):
        tree = list(tree.values())
    return any(map(any_traced, tree)) if isinstance(tree, tuple | list) else is_traced(tree)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, dict | tuple | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(item)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(function, item) for key, item in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(map_tensors(function, item) for item in tree)
    return tree
