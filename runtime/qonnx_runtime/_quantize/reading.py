"""Read a prepared float graph as placement sees a model."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, is_op, nodes_within, operand, scalar, values_read
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_core.graph.traits import Trait, carried_inputs, has_trait
from qonnx_core.placement.graph import LIVE_RANGES, Kind, Node, kind_of
from qonnx_runtime._quantize.live_ranges import live_range
from qonnx_runtime._quantize.pinning import Pins
from qonnx_runtime._quantize.sites import LayerSite, sites_at, why_float
from qonnx_runtime._stock import run_exposing

# ONNX has several spellings for these steps, where placement has one.
_SPELLINGS = {"GlobalAveragePool": "ReduceMean", "Div": "Mul"}
# Placement's own elementwise operators.
_ON_CODES = (Kind.INTEGER, Kind.CLAMP)


class FloatGraph:
    """A node's key is the name of its result, and its scope is its own name."""

    def __init__(
        self, model: ir.Model, example: Mapping[str, np.ndarray] | None, pins: Pins
    ) -> None:
        """Without an example, no layer is to be calibrated."""
        self.pins, self.is_voice = pins, bool(pins.names)
        self.model, graph, self._is_observed = model, model.graph, example is not None
        self.sites: dict[str, LayerSite] = {}
        self._shapes = {} if example is None else _float_shapes(model, example)
        self._makers = {
            v: Node("", Kind.OTHER, shape=self._shapes.get(v, ())) for v in graph.inputs
        }
        self._nodes: dict[Node, None] = dict.fromkeys(self._makers.values())
        # Each pointwise node with one operand, and how many nodes of the file read its result.
        self._pointwise: dict[Node, int] = {}
        # The nodes of the file that each such step stands for.
        self._spelling: dict[Node, list[ir.Node]] = {}
        for node in graph:
            if node.outputs[0] not in self._makers:
                self._read(node)
        for value in filter(self._makers.__contains__, graph.outputs):
            self._makers[value].is_output = True
        self.nodes = list(self._nodes)
        for each in self.nodes:
            for maker in each.inputs:
                maker.users.append(each)

    def left_in_float(self) -> dict[str, str]:
        """Each node that may hold weights but cannot be quantized, and why."""
        found = {}
        for node in self.model.graph.all_nodes():
            arrays = (constant(value) for value in node.inputs)
            has_weight = any(array is not None and array.ndim > 1 for array in arrays)
            if node.domain and has_weight and not any(sites_at(node)):
                found[str(node.name)] = f"{node.domain}.{node.op_type} is no standard operator"
            elif is_op(node, *FLOAT_LAYERS) and (reason := why_float(node)):
                found[str(node.name)] = reason
        return found

    def _read(self, node: ir.Node) -> None:
        inputs = [self._makers[value] for value in values_read(node) if value in self._makers]
        for site in (site for inner in nodes_within(node) for site in sites_at(inner)):
            # In the order in which they stand, so that only the ends count as first and last.
            key = f"{site.node.name}#{site.place}"
            inputs = [self._add_layer(site, key, inputs or [self._unknown()], is_observed=False)]
        for site in (sites := list(sites_at(node))):
            result = next(value for value in site.last_node.outputs if value.name)
            key = str(result.name) if site is sites[0] else f"{result.name}#{site.place}"
            layer = self._add_layer(site, key, inputs, self._is_observed)
            layer.shape = self._shapes.get(result, ())
            self._makers.update(dict.fromkeys(site.last_node.outputs, layer))
        if sites:
            return
        result = node.outputs[0]
        operator = _operator(node) if result in self._shapes else ""
        step = Node(operator, kind_of(operator), str(result.name), str(node.name), inputs)
        step.shape = self._shapes.get(result, ())
        if step.kind in (Kind.MOVE, Kind.CLAMP) or operator == "ReduceMean":
            # The other operands are sizes or bounds.
            step.inputs = inputs[:1]
        if node.inputs and constant(node.inputs[0]) is not None and step.kind is not Kind.INTEGER:
            step.kind = Kind.OTHER
        if has_trait(node, Trait.POINTWISE) and result in self._shapes:
            self._spelling[step] = [node]
            self._join_branches(step)
            if operator in LIVE_RANGES or len(self._spelling[step]) > 1:
                step.live_range = live_range(self.model, self._spelling[step])
            if len(step.inputs) == 1:
                self._pointwise[step] = len(result.uses()) + result.is_graph_output()
        # A BatchNorm that folds into a layer has done so by now.
        if not step.inputs or step.kind is Kind.NORM:
            step.kind = Kind.OTHER
        self._nodes[step] = None
        self._makers.update(dict.fromkeys(node.outputs, step))

    def _add_layer(self, site: LayerSite, key: str, inputs: list[Node], is_observed: bool) -> Node:
        layer = Node(site.operator, kind_of(site.operator), key, str(site.node.name), list(inputs))
        layer.weight, layer.is_observed = site.describe(), is_observed
        self.sites[key], self._nodes[layer] = site, None
        return layer

    def _unknown(self) -> Node:
        self._nodes[node := Node("", Kind.OTHER)] = None
        return node

    def _join_branches(self, step: Node) -> None:
        """Make one node of a spelled-out activation such as `x * sigmoid(x)`: it is one table."""
        if len(step.inputs) != 2:
            return
        left, right = map(self._chain_before, step.inputs)
        if (source := next((node for node in left if node in right), None)) is None:
            return
        inner = left[: left.index(source)] + right[: right.index(source)]
        if any(self._pointwise[node] != 1 for node in inner):
            return
        # GELU stays in float, as in PyTorch: the layer after it needs its own smoothed input.
        is_on_codes = all(
            node.kind in _ON_CODES and node.operator != "Tanh" for node in (*inner, step)
        )
        step.operator, step.kind = ("Swish", Kind.INTEGER) if is_on_codes else ("", Kind.OTHER)
        step.inputs = [source]
        in_order = [node for node in self._spelling if node in inner]
        self._spelling[step][:0] = [each for node in in_order for each in self._spelling[node]]
        for node in inner:
            del self._nodes[node]

    def _chain_before(self, node: Node) -> list[Node]:
        chain = [node]
        while chain[-1] in self._pointwise:
            chain.append(chain[-1].inputs[0])
        return chain


def _operator(node: ir.Node) -> str:
    """Placement's name for a step without a weight, or "" if it cannot run on codes."""
    if is_op(node, "MatMul") and not any(constant(x) is not None for x in node.inputs):
        return "Attention"
    if node.domain or is_op(node, *FLOAT_LAYERS, "LSTM", "GRU", "RNN"):
        return ""
    if is_op(node, "Resize") and not has_trait(node, Trait.SELECTS):
        return ""
    if is_op(node, "AveragePool") and set(node.attributes.get_ints("dilations", [1])) != {1}:
        return ""
    if is_op(node, "Pad") and not carried_inputs(node):
        return ""
    if is_op(node, "Div") and constant(node.inputs[1]) is None:
        return ""
    if is_op(node, "Clip"):
        bounds = [value for place in (1, 2) if (value := operand(node, place)) is not None]
        return "Clip" if all(scalar(value) is not None for value in bounds) else ""
    return _SPELLINGS.get(node.op_type, node.op_type)


def _float_shapes(
    model: ir.Model, example: Mapping[str, np.ndarray]
) -> dict[ir.Value, tuple[int, ...]]:
    """The shape of each float32 tensor on the example. This also fills in unknown types."""
    graph = model.graph
    values = [value for node in graph for value in node.outputs if value.name]
    if unknown := [value for value in values if value.type is None]:
        for value, array in run_exposing(model, example, unknown).items():
            if value.type is None and isinstance(array, np.ndarray):
                value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
    # Asking for shapes alone keeps all activations from being in memory at once.
    probes = {
        value: ir.node("Shape", [value], outputs=[ir.val(f"{value.name}/shape")])
        for value in (*graph.inputs, *values)
        if value.type == ir.TensorType(ir.DataType.FLOAT)
    }
    graph.extend(probes.values())
    try:
        shapes = run_exposing(model, example, [probe.outputs[0] for probe in probes.values()])
    finally:
        graph.remove(list(probes.values()), safe=True)
    return {value: tuple(shapes[probe.outputs[0]].tolist()) for value, probe in probes.items()}
