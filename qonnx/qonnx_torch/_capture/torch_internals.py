"""Every private name of PyTorch's that capture needs, apart from its pytree module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

SET_GRAD_ENABLED = torch._C._set_grad_enabled
BranchOnData = GuardOnDataDependentSymNode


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
