"""What transformers' models, and ours, are known by. None of it imports that library."""

from typing import Any

# Set on the module that `quantize` returned.
IS_ROOT = "_qonnx_is_root"
# The usual names of the arguments from which a model computes its loss.
TARGETS = ("labels", "label", "targets", "start_positions", "end_positions", "next_sentence_label")
IGNORED_LABEL = -100


def has_encoder(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True


def is_cache(value: Any) -> bool:
    """transformers' decoders return one by default."""
    kinds = type(value).__mro__
    return any(
        (kind.__module__, kind.__name__) == ("transformers.cache_utils", "Cache") for kind in kinds
    )
