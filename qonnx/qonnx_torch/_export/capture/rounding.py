"""Find the steps at which the user's own arithmetic jumps, so that parity can look there."""

from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from qonnx_core.formats.record import FLOAT_NOISE, RecordedActivation, largest_unmasked

aten = torch.ops.aten

_TO_WHOLE = (aten.floor, aten.ceil, aten.trunc, aten.round)
_SIGNS = (aten.sign, aten.sgn, aten.heaviside)
_COMPARISONS = (aten.gt, aten.ge, aten.lt, aten.le)
_RANKINGS = (aten.argmax, aten.argmin, aten.argsort)
# The indices are their second result.
_RANKINGS_WITH_VALUES = (aten.topk, aten.sort, aten.max, aten.min)
_SHAPE_ONLY = (aten.sym_size, aten.sym_numel, aten.ones_like, aten.zeros_like, aten.empty_like,
    aten.full_like, aten.new_ones, aten.new_zeros, aten.new_full, aten.new_empty)  # fmt: skip


def operator_of(node: fx.Node) -> Any:
    """The operator that `node` calls, whatever its overload."""
    return getattr(node.target, "overloadpacket", None)


def dtype_of(node: object) -> torch.dtype | None:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value.dtype if isinstance(value, Tensor) else None


def reads_values(node: fx.Node) -> bool:
    return operator_of(node) not in _SHAPE_ONLY


def data_nodes(graph: fx.Graph, inputs: list[fx.Node]) -> set[fx.Node]:
    """The nodes that depend on the values of the inputs, and not only on their shapes."""
    data = set(inputs)
    for node in graph.nodes:
        if reads_values(node) and data.intersection(node.all_input_nodes):
            data.add(node)
    return data


def is_rounding(node: fx.Node) -> bool:
    operands = [dtype_of(operand) for operand in node.all_input_nodes]
    if not any(dtype and dtype.is_floating_point for dtype in operands):
        return False
    operator, result = operator_of(node), dtype_of(node)
    if operator is aten._to_copy:
        return result is not None and not result.is_floating_point and result != torch.bool
    if operator is aten.div:
        return node.kwargs.get("rounding_mode") is not None
    return operator in (*_TO_WHOLE, aten.floor_divide) or is_comparison(node)


def is_comparison(node: fx.Node) -> bool:
    return operator_of(node) in (*_COMPARISONS, *_SIGNS)


def ranking_of(node: fx.Node) -> Any:
    """The operator that ranks scores, if `node` gives its indices. Tied scores leave those open."""
    if node.target is getitem and node.args[1] == 1:
        operator = operator_of(node.all_input_nodes[0])
        return operator if operator in _RANKINGS_WITH_VALUES else None
    operator = operator_of(node)
    return operator if operator in _RANKINGS or str(operator) == "torchvision.nms" else None


def record_rounding(
    node: fx.Node, operands: list[Tensor | float], result: Tensor
) -> RecordedActivation:
    if ranking_of(node):
        return RecordedActivation.of_ranking(result.numpy())
    operator = operator_of(node)
    x, *rest = (np.asarray(torch.as_tensor(operand).double()) for operand in operands)
    with np.errstate(all="ignore"):
        if operator in (aten.div, aten.floor_divide):
            x = x / rest[0]
        x = x * 10.0 ** node.kwargs.get("decimals", 0)  # type: ignore[operator]
        largest = largest_unmasked(x) or 1.0
        if is_comparison(node):
            margins, noise = (
                np.abs(x - (0 if operator in _SIGNS else rest[0])) / largest,
                FLOAT_NOISE,
            )
        else:
            x = x + 0.5 if operator is aten.round else x
            margins, noise = np.abs(x - np.rint(x)), FLOAT_NOISE * largest
    margins = np.broadcast_to(np.minimum(margins, 1), result.shape).astype(np.float16)
    return RecordedActivation(
        result.numpy(), margins, noise, largest_flip=2 if operator in _SIGNS else 1
    )
