"""Learn from calibration what the model is called with, so that export needs no example."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path

from qonnx_torch._support.conventions import has_encoder, is_cache
from qonnx_torch._support.example_inputs import Arguments, describe_inputs, remember_inputs
from qonnx_torch._support.trees import as_dicts

# `generate` computes these from the mask. Without them, the model does.
_POSITIONS = ("position_ids", "cache_position", "decoder_position_ids")


class CallLog:
    def __init__(self) -> None:
        self._example: Any = None
        # For each distinct call, the shape of each tensor by its place among the arguments.
        self._shapes: dict[tuple[tuple[str, tuple[int, ...]], ...], None] = {}

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """For one batch."""
        source: dict[str, Tensor] = {}
        turns = 0

        def encoder_called(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            source.update(_tensors(kwargs))

        def model_called(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            nonlocal turns
            caches = list(filter(is_cache, kwargs.values()))
            if not caches:
                self._add(args, kwargs)
                return
            turns += 1
            if turns == 1 and not args and _holds_no_tokens(caches[0]):
                given = _tensors(kwargs)
                self._add_prompt(given if source else _with_mask(model, given), source)

        with ExitStack() as hooks:
            hooks.enter_context(model.register_forward_pre_hook(model_called, with_kwargs=True))
            if has_encoder(model):
                encoder = model.get_encoder()  # type: ignore[operator]
                hook = encoder.register_forward_pre_hook(encoder_called, with_kwargs=True)
                hooks.enter_context(hook)
            yield

    def remember_in(self, model: nn.Module) -> None:
        if self._example is not None:
            remember_inputs(model, self._example, list(map(dict, self._shapes)))

    def _add(self, *call: Any) -> None:
        plain: Arguments = as_dicts(call)
        self._example = self._example or describe_inputs(plain)
        leaves = tree_flatten_with_path(plain)[0]
        tensors = ((path, x) for path, x in leaves if isinstance(x, Tensor) and not x.is_nested)
        self._shapes[tuple((keystr(path), tuple(x.shape)) for path, x in tensors)] = None

    def _add_prompt(self, given: dict[str, Tensor], source: dict[str, Tensor]) -> None:
        """The first turn of `generate`, as a call without a cache. Its text grows from there."""
        if source:
            # Beam search has repeated the decoder's rows.
            rows = len(next(iter(source.values())))
            given = {k: x[:rows] for k, x in given.items() if k.startswith("decoder_")}
        own = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids")
        longer = {
            name: x.new_empty(len(x), x.shape[1] + 1, *x.shape[2:], device="meta")
            for name, x in given.items()
            if name.removeprefix("decoder_") in own and x.ndim > 1
        }
        self._add((), source | given)
        self._add((), source | given | longer)


def _tensors(kwargs: dict[str, Any]) -> dict[str, Tensor]:
    return {k: x for k, x in kwargs.items() if isinstance(x, Tensor) and k not in _POSITIONS}


def _with_mask(model: nn.Module, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """`generate` leaves out a mask that has no padding, but a file should take one."""
    tokens = given.get("input_ids", given.get("inputs_embeds"))
    if tokens is None or "attention_mask" not in inspect.signature(model.forward).parameters:
        return given
    ones = tokens.new_ones(tokens.shape[:2], dtype=torch.int64)
    return given | {"attention_mask": given.get("attention_mask", ones)}


def _holds_no_tokens(cache: Any) -> bool:
    layers = getattr(cache, "self_attention_cache", cache).layers
    return not any(getattr(x, "is_initialized", False) and x.get_seq_length() for x in layers)
