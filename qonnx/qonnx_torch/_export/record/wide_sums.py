"""Compute products in float64, so that the order of their sums leaves no trace in float32."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qonnx_torch._support.torch_internals import operator_name
from qonnx_torch._support.trees import map_tensors, tensors_in

_PLAIN = (Tensor, torch.nn.Parameter)
_PRODUCTS = {
    *("scaled_dot_product_attention", "matmul", "__matmul__", "einsum", "linear"),
    *("mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "conv3d"),
}


class WideSums(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator_name(func) not in _PRODUCTS or "out" in kwargs:
            return func(*args, **kwargs)
        floats = [x for x in tensors_in((args, kwargs)) if x.is_floating_point()]
        if not floats or any(type(x) not in _PLAIN or x.dtype != torch.float32 for x in floats):
            return func(*args, **kwargs)
        args, kwargs = map_tensors(_widened, (args, kwargs))
        return func(*args, **kwargs).float()


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x
