"""Find the methods besides `forward` through which a model's calls pass.

Wrapping them too keeps `model.forward_features(x)` quantized when it is called directly.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from itertools import dropwhile
from typing import Any

from torch import nn

from qonnx_torch._quantize.interception.operators import classify, has_site
from qonnx_torch._quantize.interception.sites import Handler, running_modules
from qonnx_torch._support.stack import frames_below, is_users

# A module's id, and the name of a method.
_Method = tuple[int, str]


class MethodFinder(Handler):
    """It changes no value."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {id(module): module for module in model.modules()}
        self._stop = sys._getframe(1)
        # For each call, the methods that it came through, from the outermost on.
        self._stacks: dict[tuple[_Method, ...], None] = {}
        # How often a method has run its own module's `forward`.
        self._runs = Counter[_Method]()

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if has_site(classify(func, kwargs)[1]):
            self._stacks[self._stack()] = None
        return func(*args, **kwargs)

    def entered(self, module: nn.Module) -> None:
        if len(running_modules()) == 1:
            self._runs.update({method for method in self._stack() if method[0] == id(module)})

    def to_wrap(self) -> list[tuple[nn.Module, str]]:
        """Not a loop over `forward`, as `generate` is: each turn would get sites of its own."""
        found: dict[_Method, None] = {}
        for stack in self._stacks:
            if stack and (stack[0][1] == "generate" or self._runs[stack[0]] > 1):
                stack = tuple(dropwhile(lambda method: method[1] != "forward", stack))
            found |= dict.fromkeys(reversed(stack))
        return [(self._modules[key], name) for key, name in found if name != "forward"]

    def _stack(self) -> tuple[_Method, ...]:
        methods = []
        for frame in frames_below(sys._getframe(), self._stop):
            name = frame.f_code.co_name
            if name.startswith("__") or not is_users(frame.f_code.co_filename):
                continue
            module = self._modules.get(id(frame.f_locals.get("self")))
            if module is not None and inspect.isfunction(
                inspect.getattr_static(type(module), name, None)
            ):
                methods.append((id(module), name))
        return tuple(reversed(methods))
