"""Wrap the methods of a model's modules, so that their calls can be intercepted."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qonnx_core.errors import QonnxError
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.lost_quantizers import WatchedQuantizers
from qonnx_torch._quantize.interception.sites import run_in_scope
from qonnx_torch._support.copying import Model, private_copy


# Pickled models refer to this class by its module and name.
class QuantizedMethod:
    """Replaces one method on one module.

    Hooks would not do: they miss a direct `.forward()`, and leave the mode on after Ctrl-C.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.own = vars(module).get(name)
        self.version = state.FORMAT_VERSION

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state.check_version(stored["version"])
        vars(self).update(stored)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method itself. `inspect.signature` looks here."""
        return self.own or getattr(type(self.module), self.name).__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self.__wrapped__, *args, **kwargs)
        return _run_eagerly(self.module, self.name, WatchedQuantizers, call)


# Compiled code has other frames, so its sites would not be found.
_run_eagerly = torch.compiler.disable(run_in_scope)


def wrap_method(module: nn.Module, name: str) -> None:
    if not isinstance(vars(module).get(name), QuantizedMethod):
        vars(module)[name] = QuantizedMethod(module, name)


def float_copy(model: Model) -> Model:
    """A copy that is ready for quantizers, but has none yet."""
    qmodel = private_copy(model)
    if any(state.recipes(qmodel)):
        raise QonnxError("The model is quantized already. Pass the float model that it came from.")
    for module in qmodel.modules():
        wrap_method(module, "forward")
        vars(module)[state.RECIPE] = state.empty_recipe()
    return qmodel
