"""Find the activations whose channels can be rescaled by changing weights alone.

ReLU, sums, pooling and gating commute with a positive factor for each channel. So in a region that
is made of them, with convolutions before it and layers after it, the factors fold into those.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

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


def find_channel_groups(
    nodes: list[Node],
    outputs: Mapping[Hashable, PlannedActivation],
    layers: Mapping[Hashable, PlannedLayer],
) -> Iterator[tuple[ChannelGroup, dict[PlannedActivation, tuple[int, ...]]]]:
    """Each group, with the shape in which factors broadcast against each of its activations.

    `layers` are those that may have their weights rescaled.
    """
    calls, seen = Counter(node.key for node in nodes), set[Node]()
    for start in nodes:
        if start in seen or start.key not in outputs:
            continue
        region = _region_around(start)
        seen.update(region)
        readers = [user for node in region for user in node.users if user not in region]
        keys = [node.key for node in (*region, *readers) if node.key is not None]
        is_closed = all(
            not node.is_output and (_commutes(node) or _ends_a_convolution(node, layers))
            for node in region
        ) and all(_reads_channels(reader, layers) for reader in readers)
        if is_closed and readers and all(calls[key] == 1 for key in keys):
            shapes = {
                outputs[node.key]: (node.shape[1], *[1] * (len(node.shape) - 2))
                for node in region
                if node.key in outputs
            }
            yield ChannelGroup(list(shapes), [layers[reader.key] for reader in readers]), shapes


def _region_around(start: Node) -> dict[Node, None]:
    region, pending = {start: None}, [start]
    while pending:
        node = pending.pop()
        neighbours = [user for user in node.users if _commutes(user) and node in _scaled(user)]
        neighbours += _scaled(node) if _commutes(node) else []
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
