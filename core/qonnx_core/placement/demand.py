"""Put activation quantizers where integer kernels need them, and nowhere else.

Each layer asks for a quantized input, and that demand travels backwards through whatever can run
on codes. A convolution also has its output quantized, since onnxruntime's fast kernel needs that.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable

from qonnx_core.placement.graph import ANY_VALUE, LAYERS, Kind, Node, before_a_layer
from qonnx_core.placement.plan import PlannedActivation, Source
from qonnx_core.placement.rules import Rule


class Demand:
    """The activation quantizers of a model, by the key of a node.

    `rules` has a complete rule for each layer. Those in `apart` round their inputs by themselves.
    With `every_result`, each layer goes from codes to codes, of up to 16 bits. With
    `attention`, the layers that give queries, keys and values round their results.
    """

    def __init__(
        self,
        nodes: list[Node],
        rules: dict[Node, Rule],
        apart: Collection[Node],
        every_result: bool,
        attention: bool,
    ) -> None:
        self._every_result, self._most_bits = every_result, 16 if every_result else 8
        # Those that one layer has to itself, and those on a node's result.
        self.inputs: dict[Hashable, PlannedActivation] = {}
        self.outputs: dict[Hashable, PlannedActivation] = {}
        # What rounds a layer's input, for each of its calls.
        self.sources: dict[Hashable, list[Source]] = defaultdict(list)
        self._rules, self._apart = rules, apart
        self._before_layers = before_a_layer(nodes)
        self._demanded: dict[Node, int] = {}
        self._tails = {tail_of(node) for node in rules if self._has_codes(node)}
        # The nodes whose inputs can all be codes, so that they can run on them.
        self._on_codes: set[Node] = set()
        # For those of them that follow a BatchNorm of their own, what that one reads.
        self._normalized: dict[Node, list[Node]] = {}
        for node in nodes:
            is_pointwise = node.kind in (Kind.CLAMP, Kind.INTEGER)
            if is_pointwise and all(map(self._can_give_codes, node.inputs)):
                self._on_codes.add(node)
            elif parts := self._codes_before_norm(node):
                self._on_codes.add(node)
                self._normalized[node] = parts
        for node, rule in rules.items():
            if node.kind in LAYERS and rule.mode in ("static", "precise"):
                self._place_input(node, rule)
                self._place_output(node)
        for node in nodes if attention else ():
            self._place_operands(node)
        calls: dict[Hashable, list[Node]] = defaultdict(list)
        for node in nodes:
            calls[node.key].append(node)
        for key, activation in self.outputs.items():
            activation.live_range = _live_range(calls[key])
            other = _addend_before_relu(calls[key][0]) if len(calls[key]) == 1 else None
            if other is not None:
                activation.addend = self.outputs.get(self._origin(other).key)

    def _has_codes(self, layer: Node) -> bool:
        """Whether an integer kernel can run it, from codes to codes."""
        rule = self._rules.get(layer, Rule())
        bits = max(rule.weight_bits or 0, rule.activation_bits or 0)
        is_narrow = bits <= self._most_bits and not rule.group_size
        return layer.kind in LAYERS and rule.mode == "static" and is_narrow

    def _can_give_codes(self, node: Node) -> bool:
        node = self._origin(node)
        if node.kind is Kind.QUANTIZER or node in self._tails or node in self._on_codes:
            return True
        readers = (reader for reader in _readers(node) if reader not in self._apart)
        return node.kind in (Kind.CLAMP, Kind.INTEGER) and any(map(self._has_codes, readers))

    def _codes_before_norm(self, activation: Node) -> list[Node]:
        """As in DenseNet: a BatchNorm and its activation map each channel from codes to codes.

        The parts of a concatenation before them keep their own ranges. A residual sum before them
        stays in float, so the list is empty for it.
        """
        if not activation.is_elementwise or not activation.inputs:
            return []
        norm = activation.inputs[0]
        if norm.operator != "BatchNormalization" or len(norm.inputs) != 1:
            return []
        parts, pending = dict[Node, None](), list(norm.inputs)
        while pending:
            if (part := self._origin(pending.pop())) in parts:
                continue
            parts[part] = None
            is_pool = part.operator == "AveragePool" and part in self._on_codes
            if part.operator == "Concat":
                pending += part.inputs
            elif not (is_pool or part in self._tails or part.kind is Kind.QUANTIZER):
                return []
        return [part for part in parts if part.operator != "Concat"]

    def _place_input(self, layer: Node, rule: Rule) -> None:
        bits, origin = rule.activation_bits or 8, self._origin(layer.inputs[0])
        source = None
        if origin.kind is Kind.QUANTIZER or (
            bits <= self._most_bits
            and rule.input_range is None
            and rule.mode == "static"
            and layer not in self._apart
        ):
            # Only layers see fewer than 8 bits: a shortcut or an output beside them keeps 8.
            alike = (self._rules.get(r, Rule()) for r in _readers(origin))
            is_alone = all((r.mode, r.activation_bits) == ("static", bits) for r in alike)
            is_alone &= not any(move.is_output for move in _moves(origin))
            source = self._demand(origin, bits if is_alone else max(bits, 8))
        if source is None or (isinstance(source, PlannedActivation) and source.bits > bits):
            own = PlannedActivation.for_input(bits, rule.input_range)
            source = self.inputs.setdefault(layer.key, own)
        self.sources[layer.key].append(source)

    def _place_output(self, layer: Node) -> None:
        if (tail := tail_of(layer)) in self._tails and self._every_result:
            # What leaves the last layers is often decoded, as a detector's boxes are.
            is_inner = layer in self._before_layers
            self._demand(tail, max(self._rules[layer].activation_bits or 8, 8) if is_inner else 16)
        if self._every_result or layer.kind is not Kind.CONV or tail not in self._tails:
            return
        assert layer.weight is not None
        readers = _readers(tail)
        has_own = all(r.kind is Kind.QUANTIZER or self._has_codes(r) for r in readers)
        wants_more = any(r in self._rules and not self._has_codes(r) for r in readers)
        # More than 8 bits after an activation are of no use if there are only 8 before it.
        later = _readers(readers[0]) if len(readers) == 1 and readers[0].is_elementwise else []
        bits = [self._rules.get(reader, Rule()).activation_bits or 8 for reader in later]
        wants_more |= min(bits, default=8) > 8
        # Such as a detector's boxes, which need more than 8 bits.
        is_decoded = readers and layer.weight.groups == 1 and layer not in self._before_layers
        if not (readers and has_own) and not wants_more and not is_decoded:
            self._demand(tail, 8)

    def _place_operands(self, product: Node) -> None:
        """Of a fused attention, or of a product of two activations. Its weights stay in float."""
        if product.operator not in ("Attention", "MatMul") or len(product.inputs) < 2:
            return
        origins = [self._origin(x) for x in product.inputs[:3]]
        # A constant factor can follow the rounding.
        origins = [
            self._origin(x.inputs[0]) if x.operator == "Mul" and x.is_elementwise else x
            for x in origins
        ]
        origins = [x for x in origins if x.operator != "Softmax"]
        if self._tails.issuperset(origins):
            for origin in origins:
                self._source(origin, 8)

    def _demand(self, node: Node, bits: int) -> Source | None:
        """Have the result of `node` quantized if that is of use, and return by what."""
        source = self._source(node, bits)
        bits = min(bits, self._most_bits)
        # A loop, since a chain of residual sums can be deeper than Python's stack.
        pending, bits = [node], max(bits, 8)
        while pending:
            node = self._origin(pending.pop())
            is_done = self._demanded.get(node, 0) >= bits
            if is_done or node in self._tails or node not in self._on_codes:
                continue
            self._demanded[node] = bits
            makers = self._normalized.get(node, node.inputs)
            for maker in makers:
                if not self._runs_as_one(maker, node):
                    self._source(maker, bits)
            pending += makers
        return source

    def _runs_as_one(self, maker: Node, user: Node) -> bool:
        """A clamp joins the step before it, and a chain on one tensor becomes one table."""
        if maker.only_user is not user or maker in self._tails or maker not in self._on_codes:
            return False
        return user.kind is Kind.CLAMP or (maker.is_elementwise and user.is_elementwise)

    def _origin(self, node: Node) -> Node:
        """The node that computed the values which `node` only hands on."""
        while node.kind is Kind.MOVE or _is_relu_after_pooling(node, self._tails):
            node = node.inputs[0]
        return node

    def _source(self, node: Node, bits: int) -> Source | None:
        node = self._origin(node)
        if node.kind is Kind.QUANTIZER:
            return node.max_code
        if node not in self._tails and node.kind not in (Kind.CLAMP, Kind.INTEGER):
            return None
        activation = self.outputs.setdefault(node.key, PlannedActivation(0, positive_only=True))
        activation.bits = max(activation.bits, bits)
        activation.positive_only &= _relu_after_pooling(node) is not None
        return activation


def tail_of(layer: Node) -> Node:
    """The last of the nodes that run as one with `layer`."""
    for kind in (Kind.NORM, Kind.CLAMP):
        if _only_feeds(layer, kind):
            layer = layer.users[0]
    return layer


def _moves(node: Node) -> list[Node]:
    """`node`, and each that only hands its values on."""
    moves, relu = [node], _relu_after_pooling(node)
    for move in moves:
        moves += [user for user in move.users if user.kind is Kind.MOVE or user is relu]
    return moves


def _readers(node: Node) -> list[Node]:
    """The nodes that compute with its values, wherever those were moved."""
    moves = dict.fromkeys(_moves(node))
    return [user for move in moves for user in move.users if user not in moves]


def _live_range(calls: list[Node]) -> tuple[float, float]:
    """The part of their results that any reader tells apart."""
    ranges = [reader.live_range for call in calls for reader in _readers(call)]
    if not ranges or any(move.is_output for call in calls for move in _moves(call)):
        return ANY_VALUE
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _addend_before_relu(node: Node) -> Node | None:
    add = node.only_user
    if add is None or add.operator != "Add" or len(set(add.inputs)) != 2:
        return None
    is_rectified = add.only_user is not None and add.only_user.operator == "Relu"
    return add.inputs[add.inputs[0] is node] if is_rectified else None


def _only_feeds(node: Node, kind: Kind) -> bool:
    user = node.only_user
    return node.kind is not Kind.MOVE and user is not None and user.kind is kind


def _relu_after_pooling(node: Node) -> Node | None:
    """A ReLU that drops the negative values of `node` before anything reads them."""
    if _only_feeds(node, Kind.MOVE) and (pool := node.users[0]).operator == "MaxPool":
        relu = pool.only_user
        return relu if relu is not None and relu.operator == "Relu" else None
    return None


def _is_relu_after_pooling(node: Node, tails: set[Node]) -> bool:
    if node.operator != "Relu" or not (before := node.inputs[0].inputs):
        return False
    return before[0] in tails and _relu_after_pooling(before[0]) is node
