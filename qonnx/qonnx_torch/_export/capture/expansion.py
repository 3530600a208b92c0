"""Decompose single nodes of a captured graph.

PyTorch decomposes by tracing the whole graph again, which with dynamic sizes takes longer than all
the rest of an export.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from qonnx_torch._support.symbolic import trace_on
from qonnx_torch._support.torch_internals import writes


def decomposed(
    node: fx.Node, table: Mapping[Any, Callable[..., Any]], body: Callable[..., Any] | None = None
) -> fx.Graph | None:
    """What `node` is made of, with a placeholder for each operand. None if that is not plain."""
    sources = _operands(node)

    def call(*values: Any) -> Any:
        rest = iter(values)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: next(rest))
        return (body or node.target)(*args, **kwargs)  # type: ignore[operator]

    try:
        graph = trace_on(call, [source.meta["val"] for source in sources], node.meta["val"], table)
    except Exception:
        # The whole graph is then traced again, which either copes or gives the error.
        return None
    if any(part.op == "get_attr" or writes(part.target) for part in graph.nodes):
        return None
    graph.eliminate_dead_code()
    return graph


def _operands(node: fx.Node) -> list[fx.Node]:
    operands: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), operands.append)
    return operands


def inline(node: fx.Node, parts: fx.Graph) -> None:
    """Put the result of `decomposed` in place of `node`."""
    graph = node.graph
    copies = dict(zip(parts.find_nodes(op="placeholder"), _operands(node), strict=True))
    with graph.inserting_before(node):
        for part in parts.nodes:
            if part.op == "call_function":
                copies[part] = graph.node_copy(part, copies.__getitem__)
                copies[part].meta = {**node.meta, "val": part.meta.get("val")}
    result: Any = fx.node.map_arg(parts.output_node().args[0], copies.__getitem__)
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    for item in list(node.users):
        assert item.target is operator.getitem
        item.replace_all_uses_with(result[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(node)
