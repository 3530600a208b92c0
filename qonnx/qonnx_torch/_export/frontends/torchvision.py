"""Keep torchvision's `batched_nms` on the one of its two algorithms that can be traced.

Above 1,000 boxes it loops over the classes that it finds. Below, it moves each class's boxes apart
and runs once. Both keep the same boxes, unless an overlap lies within rounding of the threshold.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from qonnx_torch._export.frontends.base import Frontend, Outputs
from qonnx_torch._support.stack import frames_below, is_users

_BOXES = "torchvision.ops.boxes"


class Torchvision(Frontend):
    def call(self, forward: Callable[[], Outputs], check: bool) -> Outputs:
        if _BOXES not in sys.modules:
            return forward()
        with _FewBoxes():
            return forward()


class _FewBoxes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.numel:
            callers = (f for f in frames_below(sys._getframe()) if is_users(f.f_code.co_filename))
            caller = next(callers, None)
            if caller and caller.f_code is sys.modules[_BOXES].batched_nms.__code__:
                return 0
        return func(*args, **(kwargs or {}))
