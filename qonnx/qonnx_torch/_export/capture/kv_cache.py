"""A key-value cache as flat tensors, under the endings of the names that runtimes read."""

import importlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qonnx_core.errors import QonnxError
from qonnx_torch._support.conventions import is_cache

PAST, PRESENT = "past_key_values.", "present."
# In an encoder-decoder's names: self-attention, and attention to the encoder's result.
SELF, CROSS = "decoder.", "encoder."
_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def is_pairs(value: Any) -> bool:
    """A cache as hand-written decoders keep it: a key and a value for each layer."""
    return (
        isinstance(value, tuple | list)
        and len(value) > 0
        and all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in value)
        and all(isinstance(x, Tensor) for pair in value for x in pair)
    )


def flatten_cache(cache: Any, side: str = "") -> dict[str, Tensor]:
    """By names such as "0.key" or "0.decoder.key". Empty for a cache that holds no token."""
    if type(cache).__name__ == "EncoderDecoderCache":
        own, cross = cache.self_attention_cache, cache.cross_attention_cache
        return flatten_cache(own, SELF) | flatten_cache(cross, CROSS)
    if is_cache(cache):
        require_plain(cache)
        cache = [(layer.keys, layer.values) for layer in cache.layers]
    elif cache is not None and not is_pairs(cache):
        raise QonnxError(
            "Expected the cache to be a transformers Cache, or a (key, value) pair of tensors for "
            f"each layer, but got a {type(cache).__name__}."
        )
    return {
        f"{layer}.{side}{kind}": x
        for layer, pair in enumerate(cache or ())
        for kind, x in zip(("key", "value"), pair, strict=True)
        if x is not None
    }


def require_plain(cache: Any) -> None:
    others = [kind for x in cache.layers if (kind := type(x).__name__) not in _PLAIN_LAYERS]
    if type(cache).__name__ != "DynamicCache" or others:
        raise QonnxError(
            f"The cache is a {type(cache).__name__}{f' with a {others[0]}' if others else ''}, "
            "but only keys and values that grow by each token can be exported, as in a plain "
            "DynamicCache. Use that, or export without a cache."
        )


def has_dropped_tokens(cache: Any) -> bool:
    """As the layers of a sliding window do."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return any(x.keys is not None and x.get_seq_length() > x.keys.shape[-2] for x in layers)


def as_pairs(tensors: Mapping[str, Tensor], side: str = "") -> list[tuple[Tensor, Tensor]]:
    pairs: list[tuple[Tensor, Tensor]] = []
    while (key := f"{len(pairs)}.{side}key") in tensors:
        pairs.append((tensors[key], tensors[f"{len(pairs)}.{side}value"]))
    return pairs


def as_transformers_cache(tensors: Mapping[str, Tensor]) -> Any:
    """Every layer keeps all its tokens, so that one length serves. The mask makes the window."""
    transformers = importlib.import_module("transformers")

    def filled(side: str) -> Any:
        cache = transformers.DynamicCache()
        for index, (key, value) in enumerate(as_pairs(tensors, side)):
            cache.update(key, value, index)
            # Otherwise the graph would keep the copy that `update` makes.
            cache.layers[index].keys, cache.layers[index].values = key, value
        return cache

    if as_pairs(tensors, CROSS):
        return transformers.EncoderDecoderCache(filled(SELF), filled(CROSS))
    return filled("")
