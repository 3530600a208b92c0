"""Find the methods besides `forward` through which a model's calls pass.

Wrapping them too keeps `model.forward_features(x)` quantized when it is called directly.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from qonnx_torch._quantize.interception.operators import classify, has_site
from qonnx_torch._quantize.interception.sites import Handler
from qonnx_torch._support.stack import frames_below, is_users


class MethodFinder(Handler):
    """It changes no value."""

    def __init__(self, model: nn.Module) -> None:
        self.found: dict[tuple[int, str], tuple[nn.Module, str]] = {}
        self._modules = {id(module): module for module in model.modules()}
        self._stop = sys._getframe(1)

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if has_site(classify(func, kwargs)[1]):
            for frame in frames_below(sys._getframe(), self._stop):
                name = frame.f_code.co_name
                if name.startswith("__") or not is_users(frame.f_code.co_filename):
                    continue
                module = self._modules.get(id(frame.f_locals.get("self")))
                if module is not None and inspect.isfunction(
                    inspect.getattr_static(type(module), name, None)
                ):
                    self.found[id(module), name] = module, name
        return func(*args, **kwargs)
