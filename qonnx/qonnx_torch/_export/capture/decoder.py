"""How a model that generates is called: which argument is its cache, its mask and its tokens."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qonnx_core.errors import QonnxError
from qonnx_torch._export.capture.kv_cache import (
    CROSS,
    PAST,
    PRESENT,
    as_pairs,
    as_transformers_cache,
    flatten_cache,
    has_dropped_tokens,
    is_pairs,
)
from qonnx_torch._export.capture.signature import flatten_result
from qonnx_torch._support.conventions import TARGETS, has_encoder, is_cache
from qonnx_torch._support.trees import as_dicts

Tensors = dict[str, Tensor]

SOURCE_MASK, POSITIONS, HIDDEN_STATES = (
    "encoder_attention_mask",
    "position_ids",
    "last_hidden_state",
)
_CACHE_ARGUMENT = re.compile(r"past(_\w*(values?|kvs?))?|(\w+_)?caches?|cache_params")
# Export sets these itself, or has no use for them.
_IGNORED = ("use_cache", "cache_position", "encoder_outputs", "return_dict", *TARGETS)
# An encoder-decoder's arguments, and their names in the decoder's file.
_IN_THE_FILE = {
    "decoder_input_ids": "input_ids",
    "decoder_inputs_embeds": "inputs_embeds",
    "attention_mask": SOURCE_MASK,
}


@dataclasses.dataclass
class Call:
    """One call's tensors, under their names in the files."""

    # Those of the encoder's file.
    source: Tensors
    # Those of the decoder's, the new tokens first, but for the cache.
    step: Tensors
    past: Tensors


class Decoder:
    def __init__(self, model: nn.Module, arguments: Mapping[str, Any], is_served: bool) -> None:
        self._is_served = is_served
        self._name, self.has_encoder = type(model).__name__, has_encoder(model)
        self._parameters = inspect.signature(model.forward).parameters
        names = [n for n in self._parameters if _CACHE_ARGUMENT.fullmatch(n) and n != "use_cache"]
        if not names:
            raise QonnxError(
                f"{self._name}.forward takes no key-value cache. Name that argument "
                "past_key_values or cache, or export without use_cache."
            )
        self._cache_argument = names[0]
        self._constants = {
            k: v for k, v in self._without_cache(arguments).items() if not isinstance(v, Tensor)
        }
        if nested := [k for k, v in self._constants.items() if _holds_tensors(v)]:
            raise QonnxError(
                f"Beside a cache, each tensor has to be an argument of its own, but '{nested[0]}' "
                "holds some. Pass them by name, as kwargs."
            )
        if "use_cache" in self._parameters:
            self._constants["use_cache"] = True
        masks = [name for name in (*arguments, *self._parameters) if name.endswith("mask")]
        self.mask = "decoder_attention_mask" if self.has_encoder else "attention_mask"
        if self.mask not in masks and not self.has_encoder:
            self.mask = next((name for name in masks if name in arguments), self.mask)
        self._start = getattr(getattr(model, "config", None), "decoder_start_token_id", None) or 0
        # The model's first call shows these.
        self._takes_pairs, self._source_width = False, 0

    def read(self, arguments: Mapping[str, Any]) -> Call:
        """A mask that is left out has no padding."""
        given = (v for k, v in arguments.items() if k == self._cache_argument or is_cache(v))
        cache = next((each for each in given if each is not None), None)
        past = {PAST + k: _plain(x) for k, x in flatten_cache(cache).items() if x.numel()}
        if has_dropped_tokens(cache):
            raise QonnxError(
                "The cache has dropped the tokens outside its sliding window, but the file keeps "
                "them all. Fill a DynamicCache() that was made without a config, or pass no cache."
            )
        tensors = self._without_cache(arguments).items()
        step = {name: _plain(x) for name, x in tensors if isinstance(x, Tensor)}
        source = self._take_source(step) if self.has_encoder else {}
        named = [name for name in ("input_ids", "inputs_embeds") if name in step]
        tokens = next((name for name in (*named, *step) if name != self.mask), None)
        if tokens is None or step[tokens].ndim < 2 or not step[tokens].numel():
            raise QonnxError("Expected tokens of shape [batch, sequence] among the inputs.")
        return Call(source, {tokens: step[tokens]} | step, past)

    def completed(self, step: Tensors, past: int) -> Tensors:
        """With the mask and the positions, if the file takes those and the call has none."""
        step = self._with_mask(step, past)
        return self._with_positions(step) if self._is_served else step

    def _with_positions(self, step: Tensors) -> Tensors:
        """As in `generate`, padding takes up no position."""
        is_open = self.mask in step and POSITIONS in self._parameters.keys() - step.keys()
        if self.has_encoder or not is_open:
            return step
        positions = (step[self.mask].long().cumsum(1) - 1).clamp(min=0)
        return step | {POSITIONS: positions[:, -next(iter(step.values())).shape[1] :]}

    def _with_mask(self, step: Tensors, past: int) -> Tensors:
        (name, tokens), *_ = step.items()
        shape = [len(tokens), past + tokens.shape[1]]
        if self.mask not in step and self.mask in self._parameters and not self.has_encoder:
            return {name: tokens, self.mask: torch.ones(shape, dtype=torch.int64)} | step
        if self.mask in step and list(step[self.mask].shape) != shape:
            raise QonnxError(
                f"Expected {self.mask} to have the shape {shape}, for the cached tokens and the "
                f"new ones, but got {list(step[self.mask].shape)}."
            )
        return step

    def encode(self, model: nn.Module, source: Tensors) -> Tensors:
        """The keys and values for cross-attention. The rest of this call is dead code."""
        start = torch.full((next(iter(source.values())).shape[0], 1), self._start)
        result = model(**source, **self._constants, decoder_input_ids=start)
        self._source_width = result.encoder_last_hidden_state.shape[-1]
        states = {HIDDEN_STATES: result.encoder_last_hidden_state} if self._is_served else {}
        return {k: x for k, x in self.outputs(result).items() if CROSS in k} | states

    def decode(self, model: nn.Module, tensors: Tensors) -> Any:
        """The model's result for the inputs of the decoder's file."""
        step = {k: x for k, x in tensors.items() if not k.startswith(PAST)}
        past = {k.removeprefix(PAST): x for k, x in tensors.items() if k.startswith(PAST)}
        # For a prompt the model gets no cache, as its users call it.
        held = {k: x for k, x in past.items() if not any(type(n) is int and not n for n in x.shape)}
        if self._takes_pairs:
            return self.call(model, step, as_pairs(held) or None)
        if not self.has_encoder:
            return self.call(model, step, as_transformers_cache(held))
        # With cross-attention cached, only the shape counts. If not, NaN shows it.
        keys = past[f"0.{CROSS}key"]
        states = keys.new_full((keys.shape[0], keys.shape[-2], self._source_width), torch.nan)
        output = importlib.import_module("transformers.modeling_outputs").BaseModelOutput(states)
        return self.call(model, step, as_transformers_cache(held), encoder_outputs=output)

    def call(self, model: nn.Module, step: Tensors, cache: Any, **others: Any) -> Any:
        arguments = self._with_positions(step)
        if self.has_encoder:
            in_the_model = {new: old for old, new in _IN_THE_FILE.items()}
            arguments = {in_the_model.get(name, name): x for name, x in step.items()}
        return model(**others | arguments | self._constants | {self._cache_argument: cache})

    def cache_in(self, result: Any) -> Any:
        cache = next((x for x in _parts(result).values() if is_cache(x) or is_pairs(x)), None)
        if cache is None:
            raise QonnxError(
                f"{self._name} returns no key-value cache. Beside its logits, it has to return a "
                "transformers Cache, or a (key, value) pair for each layer."
            )
        self._takes_pairs = is_pairs(cache)
        return cache

    def outputs(self, result: Any) -> Tensors:
        cache = self.cache_in(result)
        rest = {
            name: part
            for name, part in _parts(result).items()
            if part is not cache and not name.startswith("encoder_")
        }
        return flatten_result(rest) | {PRESENT + k: x for k, x in flatten_cache(cache).items()}

    def _without_cache(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in arguments.items()
            if name not in (*_IGNORED, self._cache_argument)
            and value is not None
            and not is_cache(value)
        }

    def _take_source(self, step: Tensors) -> Tensors:
        """Move the encoder's inputs out of `step`, and give the rest their names in the file."""
        source = {name: step.pop(name) for name in list(step) if not name.startswith("decoder_")}
        if not source.keys() - {"attention_mask"}:
            raise QonnxError(
                f"{self._name} has an encoder, whose input is missing beside the cache. Pass it "
                "too, as input_ids or input_features."
            )
        if "input_ids" in source:
            source.setdefault("attention_mask", torch.ones_like(source["input_ids"]))
        if not step.keys() & _IN_THE_FILE.keys():
            batch = len(next(iter(source.values())))
            step["decoder_input_ids"] = torch.full((batch, 1), self._start)
        for old, new in _IN_THE_FILE.items():
            if (x := step.pop(old, source.get(old))) is not None:
                step[new] = x
        return source


def _parts(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return dict(result)
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if not isinstance(result, tuple | list):
        return {}
    names = ("logits", *(f"output_{index}" for index in range(1, len(result))))
    return dict(zip(getattr(result, "_fields", names), result, strict=False))


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(as_dicts(value)))


def _plain(x: Tensor) -> Tensor:
    """One type for every cache, so that what a step gives is what the next one takes."""
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)
