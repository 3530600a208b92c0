"""PyTorch's private names for what libraries add to it: operators and tensor subclasses."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode

# Ours stand for themselves until translation.
_NOT_LIBRARIES = ("aten", "prim", "prims", "qonnx_toolchain", "onnx", "onnx_symbolic")
_CPU_KEYS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def library_operator(func: Any, args: Any, kwargs: Any) -> OpOverload | None:
    """The overload that this call reaches, if `func` was registered with `torch.library`."""
    if isinstance(func, OpOverloadPacket):
        name, overloads = func._qualified_op_name, func.overloads()
        if name.partition("::")[0] in _NOT_LIBRARIES:
            return None
        if len(overloads) > 1:
            overloads = [torch._C._jit_resolve_packet(name, *args, **kwargs)]
        func = getattr(func, overloads[0])
    return func if isinstance(func, OpOverload) and func.namespace not in _NOT_LIBRARIES else None


def python_kernel(operator: OpOverload) -> Callable[..., Any] | None:
    """What the operator runs on the CPU, if that is written in Python."""
    name = operator.name().replace("::", "/")
    if not any(f"{name}/{key}" in torch.library._impls for key in _CPU_KEYS):
        return None
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return partial(torch.library.get_kernel(operator, "CPU").call_boxed, keys)


def awaits_subclass(types: Iterable[type]) -> bool:
    """Whether a library's `__torch_function__` has yet to see a call on these types."""
    is_foreign = any(kind.__module__.partition(".")[0] != "torch" for kind in types)
    return is_foreign and torch._C._is_torch_function_enabled()


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is made of other tensors, and says in `__torch_dispatch__` what it means."""
    kind = type(tensor)
    is_pytorchs = kind in (Tensor, FakeTensor, FunctionalTensor)
    return not is_pytorchs and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def ask_wrapper(
    operator: Any, wrappers: list[Any], args: Any, kwargs: Any, mode: TorchFunctionMode
) -> Any:
    """Call `operator` as eager PyTorch does when `wrappers` are among its arguments.

    `mode` sees the calls that a wrapper makes.
    """
    if operator._can_decompose():
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    kinds = tuple(dict.fromkeys(map(type, wrappers)))
    for wrapper in wrappers:
        with torch._C._EnableTorchFunction(), torch._C.DisableTorchFunctionSubclass(), mode:
            result = wrapper.__torch_dispatch__(operator, kinds, args, kwargs)
        if result is not NotImplemented:
            return result
    raise TypeError(f"{kinds[0].__name__} does not implement {operator}")


@contextmanager
def compiler_flag(name: str, value: object) -> Iterator[None]:
    """Let the function `torch.compiler.<name>` return `value`, under any name it is imported as.

    Its body is replaced, since releases of PyTorch keep the flag itself in different places.
    """
    function = getattr(torch.compiler, name)
    before = function.__code__, function.__defaults__
    function.__code__, function.__defaults__ = (lambda answer: answer).__code__, (value,)
    try:
        yield
    finally:
        function.__code__, function.__defaults__ = before
