"""Find a model's layers without an input for it, by calling each of their modules by itself."""

import itertools
from contextlib import suppress

import torch
from torch import Tensor, nn

from qonnx_core.placement.graph import Node


def call_each_layer(model: nn.Module, _batch: object) -> None:
    for module in model.modules():
        # A subclass may take other arguments. It then stays in float, as the summary says.
        with suppress(TypeError, ValueError, RuntimeError, AttributeError, IndexError):
            if inputs := _example(module):
                module(*inputs)


def as_unobserved(nodes: list[Node]) -> None:
    """The layers count as a chain in the modules' order, which alone has a first and a last."""
    layers = [node for node in nodes if node.weight]
    for node in layers:
        node.is_observed = False
    for before, after in itertools.pairwise(layers):
        after.inputs.append(before)
        before.users.append(after)


def _example(module: nn.Module) -> tuple[Tensor, ...]:
    if (weight := next(module.parameters(), None)) is None:
        return ()
    if isinstance(module, nn.Embedding):
        return (weight.new_zeros(1, 1, dtype=torch.int64),)
    if isinstance(module, nn.MultiheadAttention):
        return tuple(
            weight.new_zeros(1, 1, n) for n in (module.embed_dim, module.kdim, module.vdim)
        )
    if isinstance(module, nn.modules.conv._ConvNd):
        spans = zip(module.kernel_size, module.dilation, strict=True)
        return (weight.new_zeros(1, module.in_channels, *(2 * k * gap for k, gap in spans)),)
    # "nx" is that of the Conv1D of transformers, which is a Linear.
    sizes = (getattr(module, name, None) for name in ("in_features", "input_size", "nx"))
    is_layer = isinstance(module, nn.Linear | nn.RNNBase) or type(module).__name__ == "Conv1D"
    return (weight.new_zeros(1, 1, next(filter(None, sizes))),) if is_layer else ()
