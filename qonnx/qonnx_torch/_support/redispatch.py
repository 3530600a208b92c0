"""`torch.overrides.redispatch_function`, and the same for PyTorch 2.11, which lacks it."""

from types import FunctionType, ModuleType
from typing import Any

import torch

_CHECKS = "has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"


def _redispatch(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run a Python function's body, or an operator's `decompose`, past the modes at its entry."""
    kwargs = kwargs or {}
    if isinstance(func, FunctionType):
        return _without_checks(func)(*args, **kwargs)
    operator, keys = func.__self__, torch._C.DispatchKey
    if kernel := operator.py_kernels.get(keys.CompositeImplicitAutograd):
        return kernel(*args, **kwargs)
    # No backend has a kernel of its own under this key, so it leads to the composite one.
    composite = torch.library.get_kernel(operator, keys.Undefined)
    return composite.call_boxed(torch._C.DispatchKeySet(keys.CPU), *args, **kwargs)


def _without_checks(func: FunctionType) -> FunctionType:
    """A copy for which `has_torch_function` is always false, however it reaches that name."""
    denials = dict.fromkeys(_CHECKS, lambda *_: False)
    overrides = _module_with(torch.overrides, **denials)
    swaps = {id(getattr(torch.overrides, name)): denials[name] for name in _CHECKS}
    swaps |= {id(torch.overrides): overrides, id(torch): _module_with(torch, overrides=overrides)}
    scope = {name: swaps.get(id(value), value) for name, value in func.__globals__.items()}
    copy = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def _module_with(module: ModuleType, **changes: Any) -> Any:
    view = ModuleType(module.__name__)
    vars(view).update(changes, __getattr__=lambda name: getattr(module, name))
    return view


redispatch_function = getattr(torch.overrides, "redispatch_function", _redispatch)
