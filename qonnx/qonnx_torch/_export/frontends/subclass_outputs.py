"""The frontend for models that return a tensor subclass, such as a library's quantized tensor."""

from collections.abc import Callable

from torch import Tensor

from qonnx_torch._export.frontends.base import Frontend, Outputs
from qonnx_torch._support.dispatcher import awaits_subclass, is_wrapper


class SubclassOutputs(Frontend):
    def call(self, forward: Callable[[], Outputs], check: bool) -> Outputs:
        return {name: _plain(y) for name, y in forward().items()}


def _plain(y: Tensor) -> Tensor:
    if type(y).dequantize is not Tensor.dequantize:
        y = y.dequantize()
    if is_wrapper(y):
        # A sum has no form in codes, so a wrapper answers it with its values.
        y = y + 0
    return y.as_subclass(Tensor) if awaits_subclass([type(y)]) else y
