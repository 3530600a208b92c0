"""Link convolutions and what surrounds them into blocks, whose rows stay in the cache."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, as_attributes, constant, first_input, only_use, replace
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.merge import attribute_values, product_attributes
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, is_kernel

_MOST_LAYERS = 3
_X, _X_TABLE, _GATE, _RESIDUAL, _SUM_TABLE, _MEANS_TABLE = range(6)


def link_blocks(graph: ir.Graph) -> None:
    # Both are found first, while the layers of a gate are still single nodes.
    gates = {node: place for node in graph if (place := _gate_place(node)) is not None}
    tiny = {node for node in graph if is_kernel(node, "IntegerConv") and _pooled(node.outputs[0])}
    for node in list(graph):
        if node.graph is not None and is_kernel(node, "IntegerConv"):
            block = _Block(node, tiny)
            block.take_input(gates)
            if not block.take_sum():
                block.take_means()
            block.substitute()


def _weights(layer: ir.Node) -> np.ndarray:
    weights = constant(layer.inputs[1])
    assert weights is not None
    return weights


def _is_depthwise(layer: ir.Node) -> bool:
    return layer.attributes.get_int("group", 1) > 1 and _weights(layer).shape[1] == 1


def _pooled(value: ir.Value | None) -> ir.Value | None:
    """The image from whose means `value` comes, if it is still one pixel."""
    while value is not None and (node := value.producer()) is not None:
        if is_kernel(node, "IntegerGlobalAveragePool"):
            return first_input(node)
        keeps_pixel = is_kernel(node, "IntegerConv") and not any(node.attributes["pads"].as_ints())
        if node.attributes.get_int("channels_first") or not (
            keeps_pixel or is_kernel(node, "Table")
        ):
            break
        value = node.inputs[0]
    return None


def _gate_place(node: ir.Node) -> int | None:
    """Which factor of a product is a gate: a code for each image and channel of the other."""
    if not is_kernel(node, "IntegerMul") or (reader := only_use(node.outputs[0])) is None:
        return None
    if not is_kernel(reader, "IntegerConv") or reader.attributes.get_int("channels_first"):
        return None
    channels = _weights(reader).shape[1] * reader.attributes.get_int("group", 1)
    for place in (0, 1):
        gate, x = node.inputs[place], node.inputs[1 - place]
        layers = [value.producer() if value else None for value in (gate, x)]
        if _pooled(gate) is x and all(
            is_kernel(layer, "IntegerConv") and len(_weights(layer)) == channels for layer in layers
        ):
            return place
    return None


class _Block:
    def __init__(self, first: ir.Node, tiny: set[ir.Node]) -> None:
        self._layers = [first]
        while len(self._layers) < _MOST_LAYERS:
            last = self._layers[-1]
            node = only_use(last.outputs[0])
            if not is_kernel(node, "IntegerConv") or node.attributes.get_int("channels_first"):
                break
            # Dense layers spend long on each byte, and gain nothing.
            if not (_is_depthwise(last) or _is_depthwise(node) or node in tiny):
                break
            self._layers.append(node)
        self._kernel = "IntegerBlock"
        self._inputs: list[ir.Value | None] = [first.inputs[0], *[None] * _MEANS_TABLE]
        self._results = [self._layers[-1].outputs[0]]
        self._attributes: dict[str, Any] = {"gated": 0, "adds": 0, "averages": 0}

    def take_input(self, gates: dict[ir.Node, int]) -> None:
        first, x = self._layers[0], first_input(self._layers[0])
        if (node := x.producer()) is None or only_use(x) is None:
            return
        if node in gates:
            self._inputs[:3] = (
                node.inputs[1 - gates[node]],
                node.inputs[2],
                node.inputs[gates[node]],
            )
            self._attributes |= product_attributes(node, first=1 - gates[node]) | {"gated": 1}
        elif is_kernel(node, "QuantizeCodes") and first.attributes.get_int("channels_first"):
            self._kernel, self._inputs[:2] = "IntegerBlockFromFloat", node.inputs
            self._attributes |= attribute_values(node)

    def take_sum(self) -> bool:
        if not is_kernel(node := only_use(self._results[0]), "IntegerAdd"):
            return False
        is_first = node.inputs[1] is self._results[0]
        self._inputs[_RESIDUAL], self._inputs[_SUM_TABLE] = (
            node.inputs[not is_first],
            node.inputs[2],
        )
        self._attributes |= attribute_values(node) | {"adds": 1, "residual_first": int(is_first)}
        self._results = [node.outputs[0]]
        return True

    def take_means(self) -> None:
        pools = [
            n for n in self._results[0].consumers() if is_kernel(n, "IntegerGlobalAveragePool")
        ]
        if not pools:
            return
        values = attribute_values(pools[0])
        self._attributes |= {f"mean_{name}": value for name, value in values.items()}
        self._attributes["averages"] = 1
        self._results.append(pools[0].outputs[0])
        lookup = only_use(self._results[1])
        if is_kernel(lookup, "Table") and lookup.outputs[0].dtype == ir.DataType.UINT8:
            self._inputs[_MEANS_TABLE], self._results[1] = lookup.inputs[1], lookup.outputs[0]
        else:
            builder = Builder(pools[0], str(pools[0].name))
            self._inputs[_MEANS_TABLE] = builder.constant("table", IDENTITY)

    def substitute(self) -> None:
        if len(self._layers) == 1 and not any(self._inputs[_X_TABLE:]):
            return
        attributes = self._attributes | {"layers": len(self._layers)}
        for index, layer in enumerate(self._layers):
            self._inputs += layer.inputs[1:]
            attributes |= {f"{index}_{name}": v for name, v in attribute_values(layer).items()}
        name, count = self._layers[0].name, len(self._results)
        node = ir.Node(
            KERNEL_DOMAIN,
            self._kernel,
            self._inputs,
            as_attributes(attributes),
            num_outputs=count,
            name=name,
        )
        last = self._results[0].producer()
        assert last is not None
        last.prepend(node)
        for old, new in zip(self._results[::-1], node.outputs[::-1], strict=True):
            new.name = old.name
            replace(old, new)
