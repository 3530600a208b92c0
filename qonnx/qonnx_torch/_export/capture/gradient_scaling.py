"""See that a tensor is constant although a size enters it, since that size cancels out.

LSQ scales the gradient of its step `s` by `g = 1 / sqrt(x.numel() * qmax)`, by writing the step as
`(s - s * g).detach() + s * g`. With a dynamic batch, `g` is only known when the file runs.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from qonnx_torch._support.torch_internals import (
    is_in_place,
    is_traced,
    like_the_example,
    operator_name,
    outside_the_trace,
)

_COPIES = ("detach", "data", "clone", "contiguous", "float", "to")
_ALGEBRA: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "radd": operator.add,
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
    "mul": operator.mul,
    "rmul": operator.mul,
    "div": operator.truediv,
    "truediv": operator.truediv,
    "neg": operator.neg,
}
# A step has one number for each channel at most, and its formula is short.
_MOST_ELEMENTS, _MOST_OPERATIONS = 2**16, 32


class _Known(NamedTuple):
    # In `_Constant`s, and in other symbols for whatever depends on a size.
    formula: Any
    on_the_example: Tensor


class _Constant(sympy.Symbol):
    """Stands for a real tensor."""


class SizeArithmetic:
    """Follows the small traced tensors that depend on the inputs' sizes alone."""

    def __init__(self) -> None:
        self._known = WeakTensorKeyDictionary()
        # Held so that the addresses in their symbols are not used again.
        self._constants: list[Tensor] = []

    def simplified(self, func: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> Any:
        """`result`, which the call has just traced, or a real tensor if it is constant."""
        if is_in_place(func) or "out" in kwargs:
            if any(isinstance(x, Tensor) and x in self._known for x in (*args, kwargs.get("out"))):
                self._known.clear()
            return result
        if any(isinstance(x, Tensor) and is_traced(x) and x not in self._known for x in args):
            return result
        if not isinstance(result, Tensor) or any(map(is_traced, result.shape)):
            return result
        leaves = tree_leaves((args, kwargs))
        if result.numel() > _MOST_ELEMENTS or not all(map(self._has_example, leaves)):
            return result
        with outside_the_trace():
            example_args, example_kwargs = tree_map(self._example, (args, kwargs))
            value = func(*example_args, **example_kwargs)
            formula = self._formula(operator_name(func).strip("_"), args, kwargs, value)
        if all(isinstance(symbol, _Constant) for symbol in formula.free_symbols):
            return value
        self._known[result] = _Known(formula, value)
        return result

    def _has_example(self, x: Any) -> bool:
        if not is_traced(x):
            return True
        return x in self._known if isinstance(x, Tensor) else like_the_example(x) is not None

    def _example(self, x: Any) -> Any:
        if isinstance(x, Tensor) and x in self._known:
            return self._known[x].on_the_example
        return like_the_example(x)

    def _formula(self, name: str, args: tuple[Any, ...], kwargs: Any, value: Tensor) -> Any:
        if value.is_floating_point():
            if name in _COPIES and args[0].dtype == value.dtype:
                return self._symbolic(args[0])
            if name in _ALGEBRA and not kwargs and len(args) <= 2:
                formula = sympy.expand(_ALGEBRA[name](*map(self._symbolic, args)))
                if sympy.count_ops(formula) <= _MOST_OPERATIONS:
                    return formula
        return sympy.Dummy()

    def _symbolic(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x.node.expr if is_traced(x) else sympy.sympify(x + 0)
        if x in self._known:
            return self._known[x].formula
        self._constants.append(x)
        return _Constant(f"{id(x.untyped_storage())}+{x.storage_offset()}{x.shape}{x.stride()}")


@contextmanager
def symbolic_sqrt() -> Iterator[None]:
    """`math.sqrt` would fix a dynamic size. `torch.export` replaces `math.pow` in the same way."""
    sqrt = math.sqrt

    def symbolic(x: Any) -> Any:
        return x**0.5 if isinstance(x, torch.SymInt | torch.SymFloat) else sqrt(x)

    math.sqrt = symbolic
    try:
        yield
    finally:
        math.sqrt = sqrt
