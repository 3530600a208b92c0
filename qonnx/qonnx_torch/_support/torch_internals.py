"""Every private name of PyTorch's that export needs, apart from its pytree module."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import (
    _FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT,
    get_proxy_mode,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.onnx._internal.exporter import _core
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils._python_dispatch import _disable_current_modes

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
def before_the_tracer(handle: Callable[..., Any]) -> Iterator[None]:
    """Give each operator to `handle(operator, trace, args, kwargs)`. `trace` takes the last two."""
    tracer: Any = get_proxy_mode()
    trace = tracer.__torch_dispatch__

    def dispatch(_: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handle(func, partial(trace, func, types), args, kwargs or {})

    tracer.__torch_dispatch__ = MethodType(dispatch, tracer)
    try:
        yield
    finally:
        del tracer.__torch_dispatch__


def operator_name(func: Any) -> str:
    """Such as "relu", or "quantized::add" outside ATen. For a property's getter, the property's."""
    if isinstance(func, torch._ops.OpOverload):
        func = func.overloadpacket
    if isinstance(func, torch._ops.OpOverloadPacket):
        return func._qualified_op_name.removeprefix("aten::")
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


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
    """`relu` for `relu_`, if the operator is pointwise and has such a twin."""
    packet = getattr(torch.ops.aten, target.overloadpacket.__name__.removesuffix("_"), None)
    twin: Any = getattr(packet, target._overloadname, None)
    if twin is None or writes(twin) or torch.Tag.pointwise not in twin.tags:
        return None
    return twin if argument_names(target) == argument_names(twin) else None


def onnx_translator(
    opset: int, translations: Mapping[Any, Callable[..., Any]]
) -> Callable[[ExportedProgram], ir.Model]:
    """`torch.onnx.export` for a program without side effects, less two costs.

    That builds its table of operators on every call, and traces the program again even if it has
    nothing to decompose.
    """
    registry = ONNXRegistry.from_torchlib(opset_version=opset)
    for target, translation in translations.items():
        registry.register_op(target, translation)

    def translate(program: ExportedProgram) -> ir.Model:
        targets = {node.target for node in program.graph.nodes if node.op == "call_function"}
        if all(map(registry.is_registered, targets - {operator.getitem})):
            program.run_decompositions = lambda _: program
        options = {"optimize": False, "verbose": False, "opset_version": opset}
        return _core.export(program, registry=registry, **options).model  # type: ignore[arg-type]

    return translate


def size_symbols(size: int | torch.SymInt) -> set[sympy.Symbol]:
    return set() if isinstance(size, int) else set(size.node.expr.free_symbols)


def size_assumptions(size: torch.SymInt) -> list[Callable[[int], bool]]:
    """What the trace took for granted about this size alone, as tests on a number."""
    environment, symbol = size.node.shape_env, size.node.expr
    assert environment is not None
    conditions = [guard.expr for guard in environment.guards]
    for checks in environment.deferred_runtime_asserts.values():
        conditions += [check.expr for check in checks]

    def test(condition: sympy.Basic) -> Callable[[int], bool]:
        return lambda number: bool(condition.xreplace({symbol: sympy.Integer(number)}))

    distinct = {environment.replace(condition) for condition in conditions}
    return [test(condition) for condition in distinct if condition.free_symbols == {symbol}]


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside any wrappers that change how it runs, but not what it computes."""
    while True:
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif isinstance(module, torch._dynamo.OptimizedModule):
            module = module._orig_mod
        else:
            return module
