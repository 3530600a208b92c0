"""Widen a model from 16-bit floats to float32, in which onnxruntime's quantized kernels work."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_torch._export.frontends.base import Frontend

_NARROW = (torch.float16, torch.bfloat16)


class HalfPrecision(Frontend):
    def prepare(self) -> None:
        context = self.context
        context.warnings += _widen(context.model, context.given, context.run_example)


def _widen(
    model: nn.Module, inputs: Sequence[Tensor], run: Callable[[], dict[str, Tensor]]
) -> list[str]:
    """Edit `model`, and return what the user has to know. `run` calls it on float32 inputs."""
    found = {tensor.dtype for tensor in (*model.parameters(), *model.buffers(), *inputs)}
    if not (narrow := [str(dtype)[6:] for dtype in _NARROW if dtype in found]):
        return []
    # A float32 model may well keep its scales in float16.
    with contextlib.suppress(QonnxError):
        if not any(tensor.dtype in _NARROW for tensor in (*inputs, *run().values())):
            return []
    for module in model.modules():
        for name, tensor in list(module.named_parameters(recurse=False)):
            if hasattr(tensor, "__tensor_flatten__"):
                setattr(module, name, nn.Parameter(_widen_parts(tensor), requires_grad=False))
    model.float()
    return [
        f"The model or its inputs are {' and '.join(narrow)}, but the file computes in float32. "
        "It has the results of the same weights and ranges in float32."
    ]


def _widen_parts(tensor: Any) -> Tensor:
    """torchao's weights keep their type through `float()`."""

    def widened(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.float() if part.dtype in _NARROW else part
        return torch.float32 if isinstance(part, torch.dtype) and part in _NARROW else part

    names, options = tensor.__tensor_flatten__()
    if not isinstance(options, dict):
        return tensor
    parts = {name: widened(getattr(tensor, name)) for name in names}
    options = {name: widened(option) for name, option in options.items()}
    return type(tensor).__tensor_unflatten__(parts, options, tensor.shape, tensor.stride())
