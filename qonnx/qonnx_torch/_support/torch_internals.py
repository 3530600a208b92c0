"""Every private name of PyTorch's that export needs, apart from its pytree module."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from types import MethodType
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import (
    _FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT,
    get_proxy_mode,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.onnx._internal.exporter import _core, _decomp, _fx_passes
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from qonnx_torch._support.dispatcher import ask_wrapper, is_wrapper

SET_GRAD_ENABLED = torch._C._set_grad_enabled
BranchOnData = GuardOnDataDependentSymNode

_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
} | {"__setitem__"}


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that shares the memory until either is written to, or asked for its address."""
    return torch._lazy_clone(tensor)


def forget_the_trace() -> None:
    """`torch.export` keeps its last graph, and so each constant, until its next call."""
    _FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT.clear()


def is_traced(value: Any) -> bool:
    """Whether `value` stands for something that only the model's inputs decide."""
    if isinstance(value, torch.Tensor):
        if is_wrapper(value):
            return any(map(is_traced, vars(value).values())) or is_fake(value)
        return is_fake(value)
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


@contextmanager
def outside_the_trace() -> Iterator[None]:
    """Run real kernels on real tensors, in the middle of `torch.export`."""
    function_modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    try:
        with _disable_current_modes(), no_python_dispatcher():
            yield
    finally:
        for mode in reversed(function_modes):
            torch._C._push_on_torch_function_stack(mode)


@contextmanager
def before_the_tracer(handle: Callable[..., Any], mode: TorchFunctionMode) -> Iterator[None]:
    """Give each operator to `handle(operator, trace, args, kwargs)`. `trace` takes the last two.

    An operator on a wrapper tensor goes to that wrapper instead, whose own calls `mode` sees.
    """
    tracer: Any = get_proxy_mode()
    trace = tracer.__torch_dispatch__

    def dispatch(_: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wrappers = [
            x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and is_wrapper(x)
        ]
        if wrappers and func.namespace != "prim":
            with _back_in_the_trace(tracer):
                return ask_wrapper(func, wrappers, args, kwargs or {}, mode)
        return handle(func, partial(trace, func, types), args, kwargs or {})

    tracer.__torch_dispatch__ = MethodType(dispatch, tracer)
    try:
        yield
    finally:
        del tracer.__torch_dispatch__


@contextmanager
def _back_in_the_trace(tracer: Any) -> Iterator[None]:
    """Inside a handler of `before_the_tracer`, have further operators traced again."""
    keys = torch._C.DispatchKey
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    included, excluded = included.add(keys.PreDispatch), excluded.remove(keys.PreDispatch)
    with torch._C._ForceDispatchKeyGuard(included, excluded), tracer:
        yield


def operator_name(func: Any) -> str:
    """Such as "relu", or "quantized::add" outside ATen. For a property's getter, the property's."""
    if isinstance(func, torch._ops.OpOverload):
        func = func.overloadpacket
    if isinstance(func, torch._ops.OpOverloadPacket):
        return func._qualified_op_name.removeprefix("aten::")
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def keyword_arguments(schema: str) -> list[tuple[str, bool]]:
    """Each argument's name in an operator's schema, and whether it is only taken by keyword."""
    return [(each.name, each.kwarg_only) for each in torch._C.parse_schema(schema).arguments]


def has_packed_weights(script: Any) -> bool:
    """Whether a TorchScript module calls the kernels of a converted model."""
    text = str(getattr(script, "inlined_graph", ""))
    return "quantized::" in text or "aten::quantized_" in text


def is_in_place(func: Any) -> bool:
    name = operator_name(func)
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def argument_names(target: Any) -> list[str]:
    return [argument.name for argument in target._schema.arguments]


def decomposition(func: Any) -> Callable[..., Any] | None:
    """The Python body of a library's operator, if it is made of other operators."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, "default", None)
    if not isinstance(func, torch._ops.OpOverload) or func.namespace == "aten":
        return None
    return func.decompose if func._can_decompose() else None


def is_quantized(tensor: torch.Tensor) -> bool:
    """Whether it really has a quantized type, whatever a mode would answer."""
    with torch._C.DisableTorchFunction():
        return tensor.is_quantized


def like_the_example(value: Any) -> Any:
    """For a traced size its value in the example, and for a traced tensor zeros of its shape."""
    if not is_traced(value):
        return value
    if isinstance(value, torch.Tensor):
        return torch.zeros([like_the_example(size) for size in value.shape], dtype=value.dtype)
    return value.node.hint


def writes(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def may_alias(target: Any) -> bool:
    """Whether an operator's result may share memory with an operand, or nothing is known of it."""
    if not isinstance(target, torch._ops.OpOverload):
        return isinstance(target, torch._ops.OperatorBase)
    is_view = any(result.alias_info for result in target._schema.returns)
    return is_view or torch.Tag.maybe_aliasing_or_mutating in target.tags


def out_of_place(target: Any) -> Any:
    """`relu` for `relu_`, if the operator changes values alone and has such a form."""
    packet = getattr(torch.ops.aten, target.overloadpacket.__name__.removesuffix("_"), None)
    twin: Any = getattr(packet, target._overloadname, None)
    if twin is None or writes(twin) or may_alias(twin) or torch.Tag.inplace_view in target.tags:
        return None
    return twin if argument_names(target) == argument_names(twin) else None


class OnnxTranslator:
    """`torch.onnx.export` for a program without side effects, less two costs.

    That builds its tables of operators on every call, and traces the program again even if it has
    nothing to decompose.
    """

    def __init__(self, opset: int, translations: Mapping[Any, Callable[..., Any]]) -> None:
        self._opset, self._registry = opset, ONNXRegistry.from_torchlib(opset_version=opset)
        for target, translation in translations.items():
            self._registry.register_op(target, translation)

    def knows(self, target: Any) -> bool:
        return target is operator.getitem or self._registry.is_registered(target)

    @cached_property
    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        """For the operators that it does not know."""
        known = set(_decomp.get_onnx_implemented_overloads(self._registry))
        return _decomp.create_onnx_friendly_decomposition_table(known)

    def __call__(self, program: ExportedProgram) -> ir.Model:
        targets = {node.target for node in program.graph.nodes if node.op == "call_function"}
        skipped = patch.object(_fx_passes, "decompose_with_registry", lambda *_: program)
        options: dict[str, Any] = {"optimize": False, "verbose": False}
        with skipped if all(map(self.knows, targets)) else nullcontext():
            return _core.export(
                program, registry=self._registry, opset_version=self._opset, **options
            ).model


def is_higher_order(target: Any) -> bool:
    """Whether it runs a graph of its own, as `torch.cond` does."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_composite(target: Any) -> bool:
    """Whether PyTorch defines this operator by others."""
    return isinstance(target, torch._ops.OpOverload) and target._can_decompose()


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside any wrappers that change how it runs, but not what it computes."""
    while True:
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif isinstance(module, torch._dynamo.OptimizedModule):
            module = module._orig_mod
        else:
            return module
