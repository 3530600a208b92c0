"""PyTorch's private names for sizes that are symbols."""

import builtins
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_STRIDE_HELPERS = ("_reshape_view_helper", "_compute_stride", "_view_unbacked_meta")


def expression_of(size: int | torch.SymInt) -> sympy.Expr:
    """In the symbols that are left once PyTorch has merged those that it knows to be equal."""
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def layout_of(x: Tensor) -> list[sympy.Expr]:
    """Its sizes and strides, in a form that can be compared without a guard."""
    return [expression_of(size) for size in (*x.shape, *x.stride())]


def own_symbol(size: torch.SymInt) -> sympy.Expr:
    """The symbol that an input's size began with."""
    return size.node._expr


def environment_of(traced: Tensor) -> Any:
    return traced.fake_mode.shape_env  # type: ignore[attr-defined]


def guards_in(environment: Any) -> list[sympy.Basic]:
    """What the trace took for granted, less what follows from that and from sizes above 1."""
    checks = [check for some in environment.deferred_runtime_asserts.values() for check in some]
    return [each.expr for each in (*environment.guards, *checks)]


@contextmanager
def deciding(environment: Any, decide: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Whenever Python needs a symbolic value for real, ask `decide(expression, ask_pytorch)`."""
    evaluate = environment.evaluate_sym_node

    def intercepted(node: Any, *args: Any, **kwargs: Any) -> Any:
        return decide(node.expr, lambda: evaluate(node, *args, **kwargs))

    environment.evaluate_sym_node = intercepted
    try:
        yield
    finally:
        del environment.evaluate_sym_node


def is_about_sizes(environment: Any, expression: sympy.Basic) -> bool:
    """Whether each of its symbols counts something, and none is a value from `.item()`."""
    ranges = [environment.var_to_range[symbol] for symbol in expression.free_symbols]
    return all(each.is_int and each.lower >= 0 and each.upper > 1 for each in ranges)


def at_the_example(environment: Any, expression: sympy.Basic) -> sympy.Basic:
    """With the example's sizes filled in, which leaves those that the data decides."""
    return expression.xreplace(environment.backed_var_to_val)


@contextmanager
def len_of_selections(environment: Any) -> Iterator[None]:
    """Let `len` give a size that the data decides, from the moment that there is one.

    Python's own insists on a number. `torch.export` swaps `min` and `max` in the same way.
    """
    create, plain_len = environment.create_unbacked_symint, builtins.len

    def symbolic_len(x: Any) -> Any:
        is_open = type(x) is FakeTensor and x.ndim and free_unbacked_symbols(x.shape[0])
        return x.shape[0] if is_open else plain_len(x)

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        builtins.len = symbolic_len
        return create(*args, **kwargs)

    environment.create_unbacked_symint = intercepted
    try:
        yield
    finally:
        del environment.create_unbacked_symint
        builtins.len = plain_len


@contextmanager
def refusals_unlogged() -> Iterator[None]:
    """An operator that refuses a traced tensor raises, and would also log a long traceback."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def without_values() -> Iterator[None]:
    """New tensors have only a shape."""
    with refusals_unlogged(), FakeTensorMode(allow_non_fake_inputs=True):
        yield


def trace_on(
    function: Callable[..., Any],
    traced: Sequence[Any],
    result: Any,
    table: Mapping[Any, Callable[..., Any]],
) -> fx.Graph:
    """The graph of `function` on values of an earlier trace, which gave `result` there."""
    mode: Any = detect_fake_mode([result, *traced])
    with mode, enable_python_dispatcher(), mode.shape_env.ignore_fresh_unbacked_symbols():
        return make_fx(function, table)(*traced).graph


def chooses_strides(frame: FrameType) -> bool:
    """Whether this code of PyTorch's only works out how a tensor lies in memory."""
    name = frame.f_code.co_name
    is_common = frame.f_globals.get("__name__") == "torch._prims_common"
    return name.startswith(_STRIDE_HELPERS) or (
        is_common and any(word in name for word in ("contiguous", "stride", "perm", "overlapping"))
    )


@sympy.cacheit
def has_stride(expression: sympy.Basic) -> bool:
    """PyTorch writes a stride as a product of `Max(1, size)`. Its C++ shows no other sign."""
    return any(
        type(part).__name__ == "Max" and part.args[0] == 1
        for part in sympy.preorder_traversal(expression)
    )
