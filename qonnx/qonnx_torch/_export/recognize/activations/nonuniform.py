"""Tell when a uniform rounding is only the middle of an uneven or input-dependent quantizer."""

from collections.abc import Callable, Iterable

import torch
from torch import fx

from qonnx_core.graph.traits import Trait
from qonnx_torch._export.capture.rounding import dtype_of, operator_of
from qonnx_torch._export.recognize.symbolic.dataflow import has_trait
from qonnx_torch._export.recognize.symbolic.formulas import operand_nodes, shape_of

aten = torch.ops.aten

FOLLOWS_THE_INPUT = (
    "its scale or bounds are computed from its input, and QDQ needs constant ones. Calibrate "
    "them once, and keep them in a buffer."
)

_INVERSES = [
    ((aten.log, aten.log2, aten.log10, aten.log1p),
        (aten.exp, aten.exp2, aten.expm1, aten.pow, aten.ldexp)),
    ((aten.sqrt, aten.pow), (aten.sqrt, aten.pow, aten.square)),
    ((aten.tanh,), (aten.atanh,)),
    ((aten.asinh,), (aten.sinh,)),
    ((aten.sigmoid,), (aten.logit,)),
]  # fmt: skip
_SEARCHES = (aten.bucketize, aten.searchsorted, aten.argmin, aten.argmax)
_LOOKUPS = (aten.index, aten.index_select, aten.take, aten.gather, aten.embedding)
_DEPTH = 12


def is_companded(step: fx.Node) -> bool:
    """Whether a function such as log comes before `step`, and its inverse after."""
    before = {operator_of(node) for node in _nearby(step, _inputs)}
    after = _nearby(step, _users)
    squares = any(operator_of(n) is aten.mul and n.args[0] is n.args[1] for n in after)
    inverses = {operator_of(node) for node in after} | ({aten.square} if squares else set())
    return any(before.intersection(a) and inverses.intersection(b) for a, b in _INVERSES)


def statistics_before(step: fx.Node, data: set[fx.Node]) -> set[fx.Node]:
    """Values such as `x.abs().max()` that enter the arithmetic before `step`."""
    return _statistics(_nearby(step, _inputs), data)


def follows_the_input(step: fx.Node, data: set[fx.Node]) -> bool:
    """Whether one statistic scales the values both before and after `step`."""
    return bool(statistics_before(step, data) & _statistics(_nearby(step, _users), data))


def is_codebook(node: fx.Node, data: set[fx.Node]) -> bool:
    """Whether `node` picks, for each value, an entry of a constant table."""
    if operator_of(node) not in _SEARCHES:
        return False
    users = (user for nearby in _nearby(node, _users) for user in nearby.users)
    tables = (user.all_input_nodes[0] for user in users if operator_of(user) in _LOOKUPS)
    # With more axes it is a stack of weights, as of experts.
    return any(table not in data and len(shape_of(table)) <= 2 for table in tables)


def may_quantize(node: fx.Node) -> bool:
    """Whether it could round a float without a rounding step: as `x - x % step`, or in its bits."""
    source = dtype_of(node.args[0]) if node.args else None
    if source is None or not source.is_floating_point:
        return False
    is_narrow = (dtype := dtype_of(node)) and dtype.is_floating_point and dtype.itemsize == 1
    return (
        bool(is_narrow)
        or node.target is aten.view.dtype
        or operator_of(node) in (aten.remainder, aten.fmod, aten.frexp, aten.frac)
    )


def _statistics(nodes: Iterable[fx.Node], data: set[fx.Node]) -> set[fx.Node]:
    found = [
        operand
        for node in nodes
        for operand in operand_nodes(node)
        if operand in data and shape_of(operand) != shape_of(node)
    ]
    return {origin for operand in found for origin in _nearby(operand, _inputs, data)}


def _inputs(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes if _is_pointwise(node) else []


def _users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if _is_pointwise(user)]


def _is_pointwise(node: fx.Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_view = has_trait(node, Trait.REARRANGES)
    return is_tagged or is_view or bool(operand_nodes(node)) or operator_of(node) is aten.ldexp


def _nearby(
    start: fx.Node,
    neighbours: Callable[[fx.Node], list[fx.Node]],
    among: set[fx.Node] | None = None,
) -> set[fx.Node]:
    found = frontier = {start}
    for _ in range(_DEPTH):
        frontier = {other for node in frontier for other in neighbours(node)} - found
        found = found | frontier
    return found if among is None else found & among
