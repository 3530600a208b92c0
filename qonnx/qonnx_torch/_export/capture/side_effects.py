"""Rewrite the plain side effects of a graph, such as an in-place ReLU.

PyTorch can remove any side effect, but it traces the whole graph again to do so, which takes
longer than all the rest of an export.
"""

import operator
from typing import Any

import torch
from torch import fx

from qonnx_torch._export.capture.expansion import decomposed, inline
from qonnx_torch._export.capture.rounding import dtype_of, operator_of
from qonnx_torch._export.capture.simplify import drop_type_checks
from qonnx_torch._support.symbolic import layout_of
from qonnx_torch._support.torch_internals import (
    is_composite,
    is_higher_order,
    may_alias,
    out_of_place,
    writes,
)

aten = torch.ops.aten

# They are translated as they stand, although their result may be their operand.
_PLAIN_VIEWS = (aten.view, aten.reshape, aten.flatten, aten.permute, aten.transpose, aten.t,
    aten.squeeze, aten.unsqueeze, aten.slice, aten.select, aten.detach, aten.alias)  # fmt: skip


def remove_plain_side_effects(graph: fx.Graph) -> bool:
    """Return whether the graph is now free of them. It computes the same either way."""
    drop_type_checks(graph)
    for node in graph.find_nodes(op="call_function", target=aten.dropout.default):
        if not node.args[2]:
            node.target, node.args = aten.alias.default, node.args[:1]
    for node in graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        _rewrite_batch_norm(node)
    for node in graph.nodes:
        if is_higher_order(node.target) or (writes(node.target) and not _rewrite_in_place(node)):
            return False
    # With no write left, views are as good as copies. Later stages know them by their parts.
    for node in list(graph.nodes):
        is_plain = operator_of(node) in _PLAIN_VIEWS
        if may_alias(node.target) and is_composite(node.target) and not is_plain:
            if (parts := decomposed(node, {})) is None:
                return False
            inline(node, parts)
    return True


def _rewrite_batch_norm(node: fx.Node) -> None:
    args: Any = node.args
    x, weight, bias, mean, variance, training, momentum, eps, _ = args
    if training or mean is None:
        return
    with node.graph.inserting_before(node):
        target = aten._native_batch_norm_legit_no_training.default
        norm = node.graph.call_function(target, (x, weight, bias, mean, variance, momentum, eps))
    result = node.meta["val"]
    norm.meta.update(node.meta, val=(result, result.new_empty(0), result.new_empty(0)))
    node.target, node.args = operator.getitem, (norm, 0)


def _rewrite_in_place(node: fx.Node) -> bool:
    """Later readers of the tensor already name this node, so only its views could tell."""
    written, plain = node.args[0], out_of_place(node.target)
    if plain is None or not isinstance(written, fx.Node) or written.op != "call_function":
        return False
    maker = written.all_input_nodes[0] if written.target is operator.getitem else written
    others = [user for user in written.users if user is not node]
    if any(may_alias(n.target) for n in (maker, *others)) or any(node < n for n in others):
        return False
    # In place, the result keeps the operand's type and strides, whatever the other operands'.
    result = node.meta["val"]
    args, kwargs = fx.node.map_arg((node.args, dict(node.kwargs)), lambda n: n.meta["val"])
    fresh = plain(*args, **kwargs)
    if fresh.dtype != dtype_of(node) or layout_of(fresh) != layout_of(result):
        return False
    node.target = plain
    return True
