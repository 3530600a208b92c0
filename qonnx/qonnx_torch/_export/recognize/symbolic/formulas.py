"""Write each node of a graph as a formula in one earlier node, its source, where that can be."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from qonnx_core.scheme.term import Term, X, constant
from qonnx_torch._export.capture.rounding import dtype_of, operator_of
from qonnx_torch._export.recognize.symbolic import aten_terms
from qonnx_torch._export.recognize.symbolic.aten_terms import TERM_OF, TERM_TYPES, Unsupported
from qonnx_torch._export.recognize.symbolic.straight_through import simplified

aten = torch.ops.aten
# A longer formula is no quantizer, and would only slow the search.
_LONGEST = 200


@dataclass(frozen=True)
class Formula:
    # None for a constant.
    source: fx.Node | None
    term: Term
    # The axis, counted from the end, along which its constants vary.
    axis: int | None = None


class Formulas:
    def __init__(self, constants: dict[fx.Node, Tensor], source: fx.Node | None = None) -> None:
        self._constants = constants
        self._known: dict[fx.Node, Formula] = {}
        if source is not None:
            self.cut(source)

    def of(self, node: fx.Node) -> Formula:
        """A node that has no formula is its own source."""
        pending = [node]
        while pending:
            if (last := pending[-1]) in self._known:
                pending.pop()
            elif missing := [n for n in operand_nodes(last) if n not in self._known]:
                pending += missing
            else:
                self._known[last] = self.uncut(last)
        return self._known[node]

    def cut(self, node: fx.Node) -> None:
        """Make `node` the source of what follows it."""
        stale = list(node.users)
        while stale:
            user = stale.pop()
            if user in self._known and self._known[user].source is not user:
                del self._known[user]
                stale += user.users
        self._known[node] = Formula(node, X)

    def uncut(self, node: fx.Node) -> Formula:
        """The formula of `node` itself, even if it has been made a source."""
        for operand in operand_nodes(node):
            self.of(operand)
        try:
            return self._build(node)
        except Unsupported:
            return Formula(node, X)

    def before(self, node: fx.Node) -> list[fx.Node]:
        """The source of `node`, and then the nodes between the two, in order."""
        source, found = self.of(node).source, [node]
        for later in found:
            if later is not source:
                found += [n for n in operand_nodes(later) if self.of(n).source and n not in found]
        return sorted(set(found) - {node})

    def fresh(self, source: fx.Node) -> "Formulas":
        return Formulas(self._constants, source)

    def _build(self, node: fx.Node) -> Formula:
        if (dtype := dtype_of(node)) is None or dtype not in TERM_TYPES:
            raise Unsupported
        if node in self._constants:
            return _constant_formula(self._constants[node])
        if (filled := aten_terms.filling(operator_of(node), node.args, dtype)) is not None:
            return Formula(None, filled)
        if (function := _function_of(node)) is None:
            raise Unsupported
        args, kwargs = _arguments(node)
        operands = [self._known[operand] for operand in operand_nodes(node)]
        sources = {formula.source for formula in operands} - {None}
        axes = {formula.axis for formula in operands} - {None}
        if len(sources) > 1 or len(axes) > 1:
            raise Unsupported
        source = sources.pop() if sources else None
        if source and (dtype_of(source) != torch.float32 or shape_of(source) != shape_of(node)):
            raise Unsupported
        if not source and axes and operator_of(node) in (aten.view, aten.index_put):
            raise Unsupported

        common = dtype
        if operator_of(node) in aten_terms.COMPARISONS:
            common = torch.result_type(*(a.meta["val"] if dtype_of(a) else a for a in args))
        mask = aten_terms.MASKS.get(operator_of(node))
        terms = [self._term(a, torch.bool if i == mask else common) for i, a in enumerate(args)]
        kwargs = {k: self._term(a, common) if k in ("min", "max") else a for k, a in kwargs.items()}
        term = aten_terms.in_range(simplified(function(*terms, **kwargs)), dtype)
        if len(term.parts) > _LONGEST:
            raise Unsupported
        if term.value is not None:
            source = None
        return Formula(source, term, axes.pop() if axes else None)

    def _term(self, operand: Any, dtype: torch.dtype) -> Term | None:
        if operand is None:
            return None
        if dtype not in TERM_TYPES:
            raise Unsupported
        if isinstance(operand, int | float):
            return constant(operand, TERM_TYPES[dtype])
        if dtype_of(operand) is None:
            raise Unsupported
        return aten_terms.converted(self._known[operand].term, dtype_of(operand), dtype)


def operand_nodes(node: fx.Node) -> list[fx.Node]:
    """The nodes whose values a pointwise operator reads. For any other node, none."""
    if _function_of(node) is None:
        return []
    args, kwargs = _arguments(node)
    return [arg for arg in (*args, *kwargs.values()) if isinstance(arg, fx.Node)]


def shape_of(node: fx.Node) -> tuple[str, ...]:
    """As text, since comparing symbolic sizes would add assumptions to the trace."""
    return tuple(map(str, getattr(node.meta.get("val"), "shape", ())))


def _function_of(node: fx.Node) -> Any:
    operator = operator_of(node)
    if operator is aten.index_put:
        # Only `x[mask] = number`.
        args: Any = node.args
        _, (mask, *others), value, *accumulates = args
        if others or any(accumulates) or node.kwargs or dtype_of(mask) != torch.bool:
            return None
        if shape_of(mask) != shape_of(node) or set(shape_of(value)) - {"1"}:
            return None
    if node.target in (aten.view.dtype, aten.where.default):
        return None
    return TERM_OF.get(node.target) or TERM_OF.get(operator)


def _arguments(node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args: tuple[Any, ...] = node.args
    operator = operator_of(node)
    if operator in (aten.expand, aten.view):
        return args[:1], {}
    if operator is aten.copy:
        return args[1:2], {}
    if operator is aten.index_put:
        return (args[0], args[1][0], args[2]), {}
    if operator in (aten.add, aten.sub, aten.rsub) and len(args) > 2:
        return args[:2], {"alpha": args[2]}
    return args, dict(node.kwargs)


def _constant_formula(tensor: Tensor) -> Formula:
    if not tensor.numel():
        raise Unsupported
    array, varying = tensor.numpy(), []
    for axis in range(-array.ndim, 0):
        if (array == (first := array.take([0], axis))).all():
            array = first
        else:
            varying.append(axis)
    if len(varying) > 1:
        raise Unsupported
    term = constant(np.ravel(array), TERM_TYPES[tensor.dtype])
    return Formula(None, term, varying[0] if varying else None)
