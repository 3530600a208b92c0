"""Widen a model from 16-bit floats to float32, in which onnxruntime's quantized kernels work."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from logging import Logger
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from qonnx_core.errors import QonnxError
from qonnx_torch._export.frontends.base import Frontend
from qonnx_torch._support.dispatcher import library_operator
from qonnx_torch._support.torch_internals import operator_name
from qonnx_torch._support.trees import tensors_in

_NARROW = (torch.float16, torch.bfloat16)
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d")
# The copy of a model shares these with the user's, or they hold much else.
_NO_SETTINGS = (Tensor, ModuleType, Logger, Enum, fx.Graph, fx.Node)


class HalfPrecision(Frontend):
    def prepare(self) -> None:
        context = self.context
        context.warnings += _widen(context.model, context.given, context.run_example)


def _widen(
    model: nn.Module, inputs: Sequence[Tensor], run: Callable[[], dict[str, Tensor]]
) -> list[str]:
    """Edit `model`, and return what the user has to know. `run` calls it on float32 inputs."""
    settings = list(_narrow_settings(model))
    found = {tensor.dtype for tensor in (*model.parameters(), *model.buffers(), *inputs)}
    found |= {getattr(table[key], "dtype", table[key]) for table, key in settings}
    if not (narrow := [str(dtype)[6:] for dtype in _NARROW if dtype in found]):
        return []
    # A float32 model may well keep its scales in float16.
    with contextlib.suppress(QonnxError), _NarrowProducts() as products:
        outputs = run().values()
        if not products.were_seen and not any(x.dtype in _NARROW for x in (*inputs, *outputs)):
            return []
    for table, key in settings:
        table[key] = table[key].float() if isinstance(table[key], Tensor) else torch.float32
    for module in model.modules():
        for name, tensor in list(module.named_parameters(recurse=False)):
            if hasattr(tensor, "__tensor_flatten__"):
                setattr(module, name, nn.Parameter(_widen_parts(tensor), requires_grad=False))
    model.float()
    return [
        f"The model or its inputs are {' and '.join(narrow)}, but the file computes in float32. "
        "It has the results of the same weights and ranges in float32."
    ]


def _narrow_settings(model: nn.Module) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where a 16-bit tensor or type is kept out of `float()`'s reach, such as a `compute_dtype`."""
    tables = [vars(each) for each in (*model.modules(), *model.parameters())]
    seen = set(map(id, tables))
    for table in tables:
        for key, value in table.items():
            if key in ("_parameters", "_buffers", "_modules"):
                continue
            if isinstance(value, torch.dtype) or type(value) is Tensor:
                if getattr(value, "dtype", value) in _NARROW:
                    yield table, key
            elif not callable(value) and not isinstance(value, _NO_SETTINGS):
                inner = value if isinstance(value, dict) else getattr(value, "__dict__", None)
                if inner and id(inner) not in seen:
                    seen.add(id(inner))
                    tables.append(inner)


class _NarrowProducts(TorchFunctionMode):
    """Notes whether a layer computes in 16 bits, between casts of the model's own."""

    were_seen = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Tensor) and args[0].dtype in _NARROW:
            is_layer = operator_name(func).strip("_") in _PRODUCTS
            # A library's operator on one narrow tensor and its packed weights is a layer too.
            has_codes = any(not x.is_floating_point() for x in tensors_in(args))
            self.were_seen |= is_layer or (has_codes and bool(library_operator(func, args, kwargs)))
        return func(*args, **kwargs)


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
