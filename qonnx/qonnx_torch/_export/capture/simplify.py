"""Tidy a captured graph without changing any value."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qonnx_torch._export.capture.rounding import operator_of
from qonnx_torch._support.symbolic import expression_of, layout_of

aten = torch.ops.aten

_COPIES = (aten.clone, aten.detach, aten.alias, aten.lift_fresh_copy, aten.contiguous)
# ONNX has no such operators. `ConditionLog` has what they say about the inputs' sizes.
_ASSERTIONS = (aten._assert_scalar, aten._assert_async, aten.sym_constrain_range_for_size)


def simplify(graph: fx.Graph) -> None:
    drop_type_checks(graph)
    for node in graph.nodes:
        if operator_of(node) in _ASSERTIONS:
            graph.erase_node(node)
    _drop_copies(graph)
    _spell_out_shapes(graph)
    # This one operator would make the translator trace most image models again.
    for node in graph.find_nodes(op="call_function", target=aten.adaptive_avg_pool2d.default):
        if node.args[1] == [1, 1]:
            node.target, node.args = aten.mean.dim, (node.args[0], [-1, -2], True)
    graph.eliminate_dead_code()


def drop_type_checks(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)


def _spell_out_shapes(graph: fx.Graph) -> None:
    """`reshape(n, -1)` has no answer if a selection is empty, but the trace knows the size."""
    for node in graph.nodes:
        if node.target in (aten.view.default, aten.reshape.default):
            asked: Any = node.args[1]
            shape = node.meta["val"].shape
            if free_unbacked_symbols(shape):
                pairs = zip(asked, map(expression_of, shape), strict=True)
                node.update_arg(1, [int(b) if a == -1 and b.is_number else a for a, b in pairs])


def _drop_copies(graph: fx.Graph) -> None:
    """Clones are invisible in a graph without side effects, but would hide its patterns."""
    for node in graph.nodes:
        source = node.args[0] if operator_of(node) in _COPIES else None
        if node.target is aten.copy.default:
            source = node.args[1]
        if isinstance(source, fx.Node) and _alike(node, source):
            node.replace_all_uses_with(source, lambda user: user.op != "output")


def _alike(a: fx.Node, b: fx.Node) -> bool:
    """Strides count, since a later view may depend on them."""
    x, y = a.meta.get("val"), b.meta.get("val")
    if not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor) or x.dtype != y.dtype:
        return False
    return layout_of(x) == layout_of(y)
