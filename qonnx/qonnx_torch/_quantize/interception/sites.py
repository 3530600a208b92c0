"""Tell apart the calls that a model makes, without changing its class or its code.

A site is one call of a torch function: the module that makes it, and a key made of the operator,
its place in the user's code, and how often that place was passed before.
"""

import abc
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from qonnx_torch._quantize.checkpoints.state import PREFIX
from qonnx_torch._quantize.interception.positions import is_checkpoint, position
from qonnx_torch._support.redispatch import redispatch_function
from qonnx_torch._support.stack import frames_below


@dataclass(frozen=True, eq=False)
class Site:
    module: nn.Module
    operator: str
    key: str
    # Whether activation checkpointing, when it recomputes this call, would miss this site.
    lost_on_recompute: bool

    @property
    def identity(self) -> tuple[int, str]:
        # A user's module may define `==`, as a dataclass does.
        return id(self.module), self.key


class Handler(abc.ABC):
    @abc.abstractmethod
    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Carries out each call of a torch function."""

    def entered(self, module: nn.Module) -> None:  # noqa: B027
        """Sees each module whose method starts."""

    def finished(self, module: nn.Module, method: str, result: Any) -> None:  # noqa: B027
        """Sees the outermost method return."""


@dataclass
class _Scope:
    module: nn.Module
    frame: FrameType
    # Where `passes` began: a module's own methods go on with their caller's count.
    counted_from: FrameType
    passes: Counter[tuple[int, str]]
    handler: Handler


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scopes: list[_Scope] = []
        self.override: Handler | None = None


_state = _ThreadState()


class _Mode(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.multi_head_attention_forward:
            # Its layers are calls within this one.
            with self:
                return redispatch_function(func, types, args, kwargs)
        return self.handler(func, args, kwargs or {})


def run_in_scope(
    module: nn.Module, method: str, new_handler: Callable[[], Handler], call: Callable[[], Any]
) -> Any:
    """Run `call` as a method of `module`. The outermost one sends all calls to a new handler."""
    scopes, frame = _state.scopes, sys._getframe()
    handler = scopes[-1].handler if scopes else _state.override or new_handler()
    if scopes and scopes[-1].module is module:
        scope = _Scope(module, frame, scopes[-1].counted_from, scopes[-1].passes, handler)
    else:
        scope = _Scope(module, frame, frame, Counter(), handler)
    try:
        _state.scopes = [*scopes, scope]
        handler.entered(module)
        if scopes:
            return call()
        with _Mode(handler):
            result = call()
    finally:
        _state.scopes = scopes
        # A frame that holds itself would keep its callers' tensors until the next collection.
        del frame, scope
    handler.finished(module, method, result)
    return result


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Let `handler` take the place of the quantizers, as planning and calibration do."""
    previous, _state.override = _state.override, handler
    try:
        yield
    finally:
        _state.override = previous


def current_site(operator: str) -> Site:
    """The site of the call being handled. Ask once for each call."""
    scope = _state.scopes[-1]
    outer = [other for other in _state.scopes if other.module is not scope.module]
    frames = frames_below(sys._getframe(1), scope.frame)
    place, counter = position(frames), scope
    if _is_stateless_leaf(scope.module) and outer:
        # One ReLU often serves several places, each with values of its own.
        counter = outer[-1]
        place = f"{position(frames_below(scope.counted_from, counter.frame))} > {place}"
    name = f"{operator} at {place}"
    passes = counter.passes[id(scope.module), name]
    counter.passes[id(scope.module), name] += 1
    needed = frames_below(sys._getframe(1), counter.counted_from) if passes else frames
    return Site(scope.module, operator, f"{name} pass {passes}", any(map(is_checkpoint, needed)))


def running_modules() -> list[nn.Module]:
    """From the outermost to the innermost."""
    return [scope.module for scope in _state.scopes]


def _is_stateless_leaf(module: nn.Module) -> bool:
    return not module._modules and all(name.startswith(PREFIX) for name in module._parameters)
