"""What PyTorch's pointwise operators compute, as terms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from qonnx_core.scheme.term import BOOL, DOUBLE, FLOAT, Term, apply, cast, constant, truncated

aten = torch.ops.aten

_NARROW = (torch.int8, torch.uint8, torch.int16, torch.uint16)
# Integers are held as float32, which is exact far beyond any grid.
TERM_TYPES: dict[torch.dtype | None, np.dtype] = {
    **dict.fromkeys((torch.float32, torch.int32, torch.int64, *_NARROW), FLOAT),
    torch.float64: DOUBLE,
    torch.bool: BOOL,
}


class Unsupported(Exception):
    """These arguments have no term."""


def converted(term: Term, before: torch.dtype | None, after: torch.dtype) -> Term:
    if before is not None and before.is_floating_point and not after.is_floating_point:
        term = term if after == torch.bool else truncated(term)
    term = cast(term, TERM_TYPES[after])
    return term if before == after else in_range(term, after)


def in_range(term: Term, dtype: torch.dtype) -> Term:
    if dtype not in _NARROW:
        return term
    return apply("Within", term, torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _sum(op: str, a: Term, b: Term, alpha: float = 1) -> Term:
    # With a factor, PyTorch may or may not use a fused multiply-add.
    if alpha != 1:
        raise Unsupported
    return apply("Or" if a.dtype == BOOL else op, a, b)


def _div(a: Term, b: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode is None:
        return apply("Div", a, b)
    if rounding_mode == "trunc":
        return truncated(apply("Div", a, b))
    # PyTorch floors the exact quotient, not the rounded one.
    return cast(apply("Floor", apply("Div", cast(a, DOUBLE), cast(b, DOUBLE))), a.dtype)


def _round(x: Term, decimals: int = 0) -> Term:
    power = 10.0 ** abs(decimals)
    there, back = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    return (
        apply(back, apply("Round", apply(there, x, power)), power)
        if decimals
        else apply("Round", x)
    )


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    x = x if min is None else apply("Max", x, min)
    return x if max is None else apply("Min", x, max)


def _hardtanh(x: Term, min_val: Term | float = -1, max_val: Term | float = 1) -> Term:
    return apply("Min", apply("Max", x, min_val), max_val)


def _where(mask: Term, yes: Term, no: Term) -> Term:
    if mask.op in ("Less", "LessOrEqual") and set(mask.args) == {yes, no}:
        operands = (no, yes) if no.value is None else (yes, no)
        return apply("Min" if yes is mask.args[0] else "Max", *operands)
    return apply("Where", mask, yes, no)


def _copysign(x: Term, sign: Term) -> Term:
    size = apply("Abs", x)
    return apply("Where", apply("Less", sign, 0), apply("Neg", size), size)


def _heaviside(x: Term, at_zero: Term) -> Term:
    return apply("Where", apply("Equal", x, 0), at_zero, cast(apply("Less", 0, x), x.dtype))


def _logical(op: str, *operands: Term) -> Term:
    if any(operand.dtype != BOOL for operand in operands):
        raise Unsupported
    return apply(op, *operands)


def _same(x: Term, **_: Any) -> Term:
    return x


COMPARISONS: dict[Any, Callable[..., Term]] = {
    aten.lt: partial(apply, "Less"),
    aten.le: partial(apply, "LessOrEqual"),
    aten.gt: lambda a, b: apply("Less", b, a),
    aten.ge: lambda a, b: apply("LessOrEqual", b, a),
    aten.eq: partial(apply, "Equal"),
    aten.ne: lambda a, b: apply("Not", apply("Equal", a, b)),
}

# Each takes its operands in the type of its result, apart from a mask.
TERM_OF: dict[Any, Callable[..., Term]] = {
    **COMPARISONS,
    **dict.fromkeys((aten.clone, aten.detach, aten.alias, aten.contiguous, aten._to_copy), _same),
    **dict.fromkeys((aten.lift_fresh_copy, aten.expand, aten.view), _same),
    **dict.fromkeys((aten.logical_and, aten.bitwise_and, aten.__and__), partial(_logical, "And")),
    **dict.fromkeys((aten.logical_or, aten.bitwise_or, aten.__or__), partial(_logical, "Or")),
    **dict.fromkeys((aten.logical_not, aten.bitwise_not), partial(_logical, "Not")),
    aten.copy: _same,
    aten.add: partial(_sum, "Add"),
    aten.sub: partial(_sum, "Sub"),
    aten.rsub: lambda a, b, alpha=1: _sum("Sub", b, a, alpha),
    aten.mul: lambda a, b: apply("And" if a.dtype == BOOL else "Mul", a, b),
    aten.div: _div,
    aten.true_divide: _div,
    aten.floor_divide: partial(_div, rounding_mode="floor"),
    aten.neg: partial(apply, "Neg"),
    aten.abs: partial(apply, "Abs"),
    aten.sign: partial(apply, "Sign"),
    aten.sgn: partial(apply, "Sign"),
    aten.copysign: _copysign,
    aten.heaviside: _heaviside,
    aten.floor: partial(apply, "Floor"),
    aten.ceil: partial(apply, "Ceil"),
    aten.round: _round,
    aten.trunc: truncated,
    aten.frac: lambda x: apply("Sub", x, truncated(x)),
    aten.clamp: _clamp,
    aten.clip: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, max: _clamp(x, None, max),
    aten.minimum: partial(apply, "Min"),
    aten.maximum: partial(apply, "Max"),
    aten.min.other: partial(apply, "Min"),
    aten.max.other: partial(apply, "Max"),
    aten.relu: lambda x: apply("Max", x, 0),
    aten.relu6: lambda x: _hardtanh(x, 0, 6),
    aten.hardtanh: _hardtanh,
    aten.hardsigmoid: lambda x: apply("Div", _hardtanh(apply("Add", x, 3), 0, 6), 6),
    aten.hardswish: lambda x: apply("Div", apply("Mul", x, _hardtanh(apply("Add", x, 3), 0, 6)), 6),
    aten.threshold: lambda x, at, value: apply("Where", apply("LessOrEqual", x, at), value, x),
    aten.where: _where,
    aten.masked_fill: lambda x, mask, value: _where(mask, value, x),
    aten.index_put: lambda x, mask, value: _where(mask, value, x),
}
# The position of the operand that stays a mask.
MASKS = {aten.where: 0, aten.masked_fill: 1, aten.index_put: 1}

_FILLS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero), lambda *_: 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda *_: 1),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full, aten.fill), lambda *args: args[-1]),
    aten.scalar_tensor: lambda value: value,
}


def filling(operator: Any, args: tuple[Any, ...], dtype: torch.dtype) -> Term | None:
    """The one number that fills the result, for an operator such as `ones_like`."""
    value = _FILLS[operator](*args) if operator in _FILLS else None
    return constant(value, TERM_TYPES[dtype]) if isinstance(value, int | float) else None
