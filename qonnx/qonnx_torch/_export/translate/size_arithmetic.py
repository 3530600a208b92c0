"""Translate arithmetic on sizes so that it gives what Python does.

PyTorch's exporter rounds `-7 // 2` towards zero, and takes `math.floor(n * 0.7)` in float32.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx import numpy_helper
from onnxscript import opset18 as op
from torch import fx

_DOUBLE, _INT = ir.DataType.DOUBLE, ir.DataType.INT64
_ON_FLOATS: dict[Any, str] = {
    **{operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul", operator.truediv: "Div"},
    **{operator.pow: "Pow", operator.neg: "Neg", torch.sym_max: "Max", torch.sym_min: "Min"},
    **{torch.sym_float: "Identity", torch.sym_sqrt: "Sqrt"},
}
# The Cast to an integer that follows them truncates.
_TO_INTEGER: dict[Any, str] = {
    math.floor: "Floor",
    math.ceil: "Ceil",
    math.trunc: "Identity",
    round: "Round",
}
_TARGETS = {op_type: target for target, op_type in _ON_FLOATS.items()}


def rounded_size(rounding: str, formula: Any) -> Any:
    """A node's target. `formula` is a number, or a list of an ONNX operator and its operands."""

    def value(term: Any) -> Any:
        return _TARGETS[term[0]](*map(value, term[1:])) if isinstance(term, list | tuple) else term

    return next(f for f, name in _TO_INTEGER.items() if name == rounding)(value(formula))


def round_sizes_in_float64(graph: fx.Graph) -> None:
    """Give each size that is rounded from a float its whole formula, from integers on."""

    def formula(arg: Any) -> Any:
        is_float = isinstance(arg, fx.Node) and isinstance(arg.meta.get("val"), torch.SymFloat)
        if is_float and arg.target in _ON_FLOATS:
            return [_ON_FLOATS[arg.target], *map(formula, arg.args)]
        return arg

    for node in graph.nodes:
        if node.target in _TO_INTEGER and len(node.args) == 1:
            node.args = _TO_INTEGER[node.target], formula(node.args[0])
            node.target = rounded_size
    graph.eliminate_dead_code()


def _in_float64(term: Any) -> Any:
    if isinstance(term, list | tuple):
        return getattr(op, term[0])(*map(_in_float64, term[1:]))
    if isinstance(term, int | float):
        return op.Constant(value=numpy_helper.from_array(np.array(term, np.float64)))
    return op.Cast(term, to=_DOUBLE)


def _translate_rounded_size(rounding: str, formula: Any) -> Any:
    return op.Cast(_in_float64([rounding, formula]), to=_INT)


def _floor_divide(self: Any, other: Any) -> Any:
    if any(isinstance(x, float) or getattr(x, "dtype", _INT) != _INT for x in (self, other)):
        return op.Cast(_in_float64(["Floor", ["Div", self, other]]), to=ir.DataType.FLOAT)
    return op.Div(op.Sub(self, op.Mod(self, other)), other)


def _count(self: Any) -> Any:
    return op.Size(self)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    rounded_size: _translate_rounded_size,
    operator.floordiv: _floor_divide,
    torch.ops.aten.sym_numel.default: _count,
}
