"""Find the activations whose channels can be rescaled by changing weights alone.

ReLU, sums, pooling and gating commute with a positive factor for each channel. So in a region that
is made of them, with convolutions before it and layers after it, the factors fold into those.

A hard swish or a SiLU does not commute. In a model with depthwise layers, whose channels differ
most, it ends one region and starts another all the same, and a Mul stays on each side of it. So
does a squeeze-and-excite gate there, which can turn the loudest channels into the quietest.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np

from qonnx_core.placement.graph import Kind, Node
from qonnx_core.placement.plan import ChannelGroup, PlannedActivation, PlannedLayer

# With the count of their inputs, none of which may be a constant.
_COMMUTING = {
    **dict.fromkeys(("Relu", "LeakyRelu", "MaxPool", "AveragePool", "ReduceMean"), 1),
    **dict.fromkeys(("Identity", "Flatten", "Reshape", "Squeeze", "Resize"), 1),
    "Add": 2,
    "Sub": 2,
    "Mul": 2,
}
# As in squeeze-and-excite. A product hands its factors on to the other operand.
_GATES = ("Sigmoid", "HardSigmoid")
_SWISHES = ("HardSwish", "Swish")

Outputs = Mapping[Hashable, PlannedActivation]


def add_channel_groups(
    nodes: list[Node], outputs: Outputs, layers: Mapping[Hashable, PlannedLayer]
) -> list[ChannelGroup]:
    """Give the members of each group factors of 1. `layers` may have their weights rescaled."""
    calls, seen, groups = Counter(node.key for node in nodes), set[Node](), []
    borders = {node for node in nodes if _is_border(node, outputs) and calls[node.key] == 1}
    if not any(node.weight and node.weight.is_depthwise for node in nodes):
        borders.clear()
    order = {node: index for index, node in enumerate(nodes)}
    for start in nodes:
        if start in seen or start.key not in outputs:
            continue
        region = _region_around(start, borders)
        seen.update(region)
        readers = [user for node in region for user in node.users if user not in region]
        keys = [node.key for node in (*region, *readers) if node.key is not None]
        is_closed = all(
            not node.is_output
            and (node in borders or _commutes(node) or _ends_a_convolution(node, layers))
            for node in region
        ) and all(each in borders or _reads_channels(each, layers) for each in readers)
        is_depthwise = start.weight and start.weight.is_depthwise and calls[start.key] == 1
        if is_depthwise and start.users and not _reaches_codes(start):
            # Its channels differ enough to pay for a Mul before whatever reads them in float.
            groups.append(ChannelGroup([_with_factors(start, outputs)], []))
        elif is_closed and readers and all(calls[key] == 1 for key in keys):
            weighted = [layers[each.key] for each in readers if each not in borders]
            for layer in weighted:
                layer.smoothing = np.ones(start.shape[1], np.float32)
            in_order = sorted(region, key=order.__getitem__)
            rounded = [_with_factors(node, outputs) for node in in_order if node.key in outputs]
            groups.append(ChannelGroup(rounded, weighted))
    for node in borders:
        own, (maker,) = outputs[node.key], _scaled(node)
        own.origin = outputs[maker.key]
        for gate in (each for each in node.inputs if each is not maker):
            own.gate = _with_factors(gate, outputs)
    return groups


def _reaches_codes(node: Node) -> bool:
    return any(
        _reaches_codes(user) if user.kind is Kind.MOVE else user.kind is not Kind.OTHER
        for user in node.users
    )


def _with_factors(node: Node, outputs: Outputs) -> PlannedActivation:
    activation = outputs[node.key]
    activation.factors = np.ones((node.shape[1], *[1] * (len(node.shape) - 2)), np.float32)
    return activation


def _is_border(node: Node, outputs: Outputs) -> bool:
    """Whether it goes from codes to codes, and may have other factors on each side."""
    if len(node.shape) < 3 or any(each.key not in outputs for each in (node, *node.inputs)):
        return False
    if node.operator == "Mul" and _commutes(node):
        (gate,) = (each for each in node.inputs if each.operator in _GATES)
        is_by_channel = math.prod(gate.shape[1:]) == gate.shape[1] == node.shape[1]
        return is_by_channel and gate.only_user is node
    return node.operator in _SWISHES


def _region_around(start: Node, borders: set[Node]) -> dict[Node, None]:
    def joins(node: Node) -> list[Node]:
        return _scaled(node) if _commutes(node) and node not in borders else []

    region, pending = {start: None}, [start]
    while pending:
        node = pending.pop()
        neighbours = [user for user in node.users if node in joins(user)] + joins(node)
        pending += [other for other in neighbours if other not in region]
        region.update(dict.fromkeys(neighbours))
    return region


def _scaled(node: Node) -> list[Node]:
    """The inputs that have to carry the factors of its result."""
    return [each for each in node.inputs if node.operator != "Mul" or each.operator not in _GATES]


def _commutes(node: Node) -> bool:
    if node.kind is Kind.OTHER or len(node.inputs) != _COMMUTING.get(node.operator):
        return False
    if node.operator == "Mul" and len(_scaled(node)) != 1:
        return False
    ranks = {len(maker.shape) for maker in node.inputs}
    return len(node.shape) > 1 == len(ranks) and all(
        maker.shape[1:2] == node.shape[1:2] and (len(node.inputs) > 1 or _same_batch(maker, node))
        for maker in _scaled(node)
    )


def _same_batch(a: Node, b: Node) -> bool:
    return a.shape[0] == b.shape[0]


def _ends_a_convolution(node: Node, layers: Mapping[Hashable, PlannedLayer]) -> bool:
    if node.kind is Kind.NORM and node.inputs[0].only_user is node:
        node = node.inputs[0]
    if node.kind is not Kind.CONV or node.key not in layers or node.weight is None:
        return False
    return node.shape[1] == node.weight.output_channels


def _reads_channels(node: Node, layers: Mapping[Hashable, PlannedLayer]) -> bool:
    if node.key not in layers or node.weight is None or layers[node.key].shares_weight:
        return False
    shape = node.inputs[0].shape
    return shape[1:2] == (node.weight.input_channels,) and (
        node.kind is Kind.CONV or len(shape) == 2
    )
