"""Link convolutions and what surrounds them into blocks, whose rows stay in the cache."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, only_use
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.merges import product_attributes
from qonnx_runtime._backends.fusions.residuals import residual_after
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.forms import made_by, matches
from qonnx_runtime._backends.matching.substitute import Input, attributes_of, name_of, substitute

_MOST_LAYERS = 3
_X, _X_TABLE, _GATE, _RESIDUAL, _SUM_TABLE, _MEANS_TABLE = range(6)


def blocks(graph: ir.Graph, _: Backend) -> None:
    # Both are found first, while the layers of a gate are still single nodes.
    gates = {node: place for node in graph if (place := _gate_place(node)) is not None}
    tiny = {node for node in graph if matches(node, "IntegerConv") and _pooled(node.outputs[0])}
    for node in list(graph):
        if node.graph is not None and matches(node, "IntegerConv"):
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
        if matches(node, "IntegerGlobalAveragePool"):
            return first_input(node)
        keeps_pixel = matches(node, "IntegerConv") and not any(node.attributes["pads"].as_ints())
        if node.attributes.get_int("channels_first") or not (keeps_pixel or matches(node, "Table")):
            break
        value = node.inputs[0]
    return None


def _gate_place(node: ir.Node) -> int | None:
    """Which factor of a product is a gate: a code for each image and channel of the other."""
    if not matches(node, "IntegerMul") or (reader := only_use(node.outputs[0])) is None:
        return None
    if not matches(reader, "IntegerConv") or reader.attributes.get_int("channels_first"):
        return None
    channels = _weights(reader).shape[1] * reader.attributes.get_int("group", 1)
    for place in (0, 1):
        gate, x = node.inputs[place], node.inputs[1 - place]
        layers = [made_by(value, "IntegerConv") for value in (gate, x)]
        if _pooled(gate) is x and all(each and len(_weights(each)) == channels for each in layers):
            return place
    return None


class _Block:
    def __init__(self, first: ir.Node, tiny: set[ir.Node]) -> None:
        self._layers = [first]
        while len(self._layers) < _MOST_LAYERS:
            last = self._layers[-1]
            node = only_use(last.outputs[0])
            if not matches(node, "IntegerConv") or node.attributes.get_int("channels_first"):
                break
            # Dense layers spend long on each byte, and gain nothing.
            if not (_is_depthwise(last) or _is_depthwise(node) or node in tiny):
                break
            self._layers.append(node)
        self._kernel = "IntegerBlock"
        self._inputs: list[Input] = [first.inputs[0], *[None] * _MEANS_TABLE]
        self._results = [self._layers[-1].outputs[0]]
        self._attributes: dict[str, Any] = {"gated": 0, "adds": 0, "averages": 0}

    def take_input(self, gates: dict[ir.Node, int]) -> None:
        first, x = self._layers[0], first_input(self._layers[0])
        if (node := x.producer()) is None or only_use(x) is None:
            return
        if node in gates:
            gate, gated = node.inputs[gates[node]], node.inputs[1 - gates[node]]
            self._inputs[:3] = gated, node.inputs[2], gate
            self._attributes |= product_attributes(node, first=gated) | {"gated": 1}
        elif matches(node, "QuantizeCodes") and first.attributes.get_int("channels_first"):
            self._kernel, self._inputs[:2] = "IntegerBlockFromFloat", node.inputs
            self._attributes |= attributes_of(node)

    def take_sum(self) -> bool:
        if residual := residual_after(self._results[0]):
            self._inputs[_RESIDUAL], self._inputs[_SUM_TABLE] = residual.inputs
            self._attributes |= residual.attributes | {"adds": 1}
            self._results = [residual.result]
        return residual is not None

    def take_means(self) -> None:
        for pool in self._results[0].consumers():
            if matches(pool, "IntegerGlobalAveragePool"):
                self._attributes |= {f"mean_{k}": v for k, v in attributes_of(pool).items()}
                chain, self._attributes["averages"] = Chain(pool.outputs[0]), 1
                self._inputs[_MEANS_TABLE] = chain.take_table()
                return self._results.append(chain.value)

    def substitute(self) -> None:
        if len(self._layers) == 1 and all(x is None for x in self._inputs[_X_TABLE:]):
            return
        attributes = self._attributes | {"layers": len(self._layers)}
        for index, layer in enumerate(self._layers):
            self._inputs += layer.inputs[1:]
            attributes |= {f"{index}_{name}": v for name, v in attributes_of(layer).items()}
        substitute(self._results, self._kernel, self._inputs, attributes, name_of(self._layers[0]))
