"""The placeholder op that stands for a quantizer in a captured graph."""

import torch
from torch import Tensor


@torch.library.custom_op("qonnx_toolchain::placeholder", mutates_args=())
def _placeholder(x: Tensor, index: int) -> Tensor:
    """Stands for the quantizer with this index. `record` gives it its meaning, not PyTorch."""
    # The exporter calls it on each weight for its type. Memory that is never written is free.
    return torch.empty_like(x)


@_placeholder.register_fake
def _(x: Tensor, index: int) -> Tensor:
    return torch.empty_like(x)


PLACEHOLDER = torch.ops.qonnx_toolchain.placeholder.default
