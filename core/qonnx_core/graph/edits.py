"""Small questions about an onnx_ir graph, and small edits to one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

# Under this key, a subgraph can name the graph that is to hold its constants.
OUTER = "qonnx_outer"

Operand = ir.Value | np.ndarray | np.generic | list[int] | None


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The contents of `value`, if no caller can change them."""
    if value is None or value.is_graph_input():
        return None
    if (copy := producer(value, "Identity")) is not None:
        return constant(copy.inputs[0])
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return array.item() if array is not None and array.size == 1 else None


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be optional."""
    return node.inputs[index] if index < len(node.inputs) else None


def first_input(node: ir.Node) -> ir.Value:
    value = node.inputs[0]
    assert value is not None
    return value


def every_node(model: ir.Model) -> Iterator[ir.Node]:
    """Those of its subgraphs and its functions too."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.all_nodes()


def nodes_within(node: ir.Node) -> list[ir.Node]:
    """Those of its subgraphs."""
    bodies = (a.as_graph() for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH)
    return [inner for body in bodies for inner in body.all_nodes()]


def values_read(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs take from the graph around it."""
    values = (value for each in (node, *nodes_within(node)) for value in each.inputs)
    return [value for value in values if value is not None and value.graph is node.graph]


def is_op(node: ir.Node, *op_types: str) -> bool:
    """Whether `node` is one of these standard operators."""
    return node.domain == "" and node.op_type in op_types


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and is_op(node, *op_types) else None


def only_consumer(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if nothing else can see it."""
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def only_use(value: ir.Value) -> ir.Node | None:
    """The same, if that node also reads it just once."""
    return only_consumer(value) if len(value.uses()) == 1 else None


def remove_if_unused(node: ir.Node) -> None:
    """Remove `node` if nothing reads it, and then whatever only it read."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.graph is None or any(v.uses() or v.is_graph_output() for v in node.outputs):
            continue
        pending += node.predecessors()
        node.graph.remove(node, safe=True)


def as_attributes(values: Mapping[str, Any]) -> list[ir.Attr]:
    """onnx_ir's own conversion tests each number against protocols, which takes far longer."""
    kinds: dict[type, Any] = {int: ir.AttrInt64, float: ir.AttrFloat32, ir.Attr: lambda _, x: x}

    def converted(name: str, value: Any) -> ir.Attr:
        is_ints = isinstance(value, list | tuple) and value and {*map(type, value)} == {int}
        convert = ir.AttrInt64s if is_ints else kinds.get(type(value))
        return (convert or ir.convenience.convert_attribute)(name, value)

    return [converted(name, value) for name, value in values.items() if value is not None]


class Builder:
    """Adds constants and nodes in front of `anchor`, named `<prefix>.<role>`."""

    def __init__(self, anchor: ir.Node, prefix: str) -> None:
        assert anchor.graph is not None
        self._graph = anchor.graph
        self._holder = anchor.graph.meta.get(OUTER, anchor.graph)
        self._anchor = anchor
        self._prefix = prefix

    def constant(self, role: str, array: np.ndarray | np.generic) -> ir.Value:
        name, copies = f"{self._prefix}.{role}", 1
        while name in self._holder.initializers:
            copies += 1
            name = f"{self._prefix}.{role}_{copies}"
        tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
        value = ir.val(name, tensor.dtype, np.shape(array), const_value=tensor)
        self._holder.register_initializer(value)
        return value

    def node(
        self,
        role: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        domain: str = "",
        **attributes: Any,
    ) -> ir.Value:
        node = ir.Node(
            domain, op_type, inputs, as_attributes(attributes), name=f"{self._prefix}.{role}"
        )
        node.outputs[0].name = node.name
        self._graph.insert_before(self._anchor, node)
        return node.outputs[0]

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """A standard node under its operator's name. Numbers become constants, and a list int64."""
        inputs = [
            self.constant("constant", np.array(x, np.int64) if isinstance(x, list) else x)
            if isinstance(x, list | np.ndarray | np.generic)
            else x
            for x in operands
        ]
        return self.node(op_type, op_type, inputs, "", **attributes)


def replace(old: ir.Value, new: ir.Value) -> None:
    """Let `new` stand wherever `old` did, with its type, and drop what only `old` needed."""
    new.type, new.shape = old.type, old.shape
    if old.is_graph_output():
        new.name = old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    if (node := old.producer()) is not None:
        remove_if_unused(node)
