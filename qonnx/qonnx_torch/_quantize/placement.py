"""Put quantizers where integer kernels need them, and nowhere else.

Each layer asks for a quantized input, and that demand travels backwards through whatever can run
on codes. A convolution also has its output quantized, since onnxruntime's fast kernel needs that.
"""

from dataclasses import dataclass, field

from qonnx_torch._quantize.dataflow import Call, beyond_a_layer
from qonnx_torch._quantize.operators import LAYERS, Kind
from qonnx_torch._quantize.rules import Rule

Identity = tuple[int, str]


@dataclass(eq=False)
class Activation:
    bits: int = 0
    positive_only: bool = True
    pinned: tuple[float, float] | None = None


@dataclass(eq=False)
class Layer:
    rule: Rule
    # Its input's quantizer, or the largest code of the user's PACT. A shared layer has several.
    sources: list[Activation | int] = field(default_factory=list)
    tails: list[Call] = field(default_factory=list)


class Placement:
    """The quantizers of a model, by site. `rules` has a complete rule for each layer's call."""

    def __init__(self, calls: list[Call], rules: dict[Call, Rule]) -> None:
        self.layers: dict[Identity, Layer] = {}
        self.inputs: dict[Identity, Activation] = {}
        self.outputs: dict[Identity, Activation] = {}
        self._rules = rules
        self._before_layers = beyond_a_layer(calls[::-1], "users")
        self._demanded: set[Call] = set()
        self._tails = {_tail(call) for call in rules if self._has_codes(call)}
        # The calls whose inputs can all be codes, so that they can run on them.
        self._on_codes: set[Call] = set()
        for call in calls:
            is_pointwise = call.kind in (Kind.CLAMP, Kind.INTEGER)
            if is_pointwise and all(map(self._can_give_codes, call.inputs)):
                self._on_codes.add(call)
        for call, rule in rules.items():
            if rule.mode != "float":
                self._place_around(call, rule)

    def _has_codes(self, layer: Call) -> bool:
        """Whether an integer kernel can run it, from codes to codes."""
        rule = self._rules.get(layer, Rule())
        bits = max(rule.weight_bits or 0, rule.activation_bits or 0)
        return layer.kind in LAYERS and rule.mode == "static" and bits <= 8

    def _can_give_codes(self, call: Call) -> bool:
        call = self._origin(call)
        if call.kind is Kind.PACT or call in self._tails or call in self._on_codes:
            return True
        return call.kind in (Kind.CLAMP, Kind.INTEGER) and any(map(self._has_codes, _readers(call)))

    def _place_around(self, call: Call, rule: Rule) -> None:
        layer = self.layers.setdefault(call.identity, Layer(rule))
        if rule.mode not in ("static", "precise"):
            return
        bits, origin = rule.activation_bits or 8, self._origin(call.inputs[0])
        source = None
        if origin.kind is Kind.PACT or (
            bits <= 8 and rule.input_range is None and rule.mode == "static"
        ):
            # Only layers see fewer than 8 bits: a shortcut beside them keeps 8.
            alike = (self._rules.get(r, Rule()) for r in _readers(origin))
            is_alone = all((r.mode, r.activation_bits) == ("static", bits) for r in alike)
            source = self._demand(origin, bits if is_alone else 8)
        if source is None or (isinstance(source, Activation) and source.bits > bits):
            own = Activation(bits, False, rule.input_range)
            source = self.inputs.setdefault(call.identity, own)
        layer.sources.append(source)
        layer.tails.append(tail := _tail(call))
        if call.kind is Kind.CONV and tail in self._tails:
            readers = _readers(tail)
            has_own = all(r.kind is Kind.PACT or self._has_codes(r) for r in readers)
            wants_more = any(r in self._rules and not self._has_codes(r) for r in readers)
            # Such as a detector's boxes, which need more than 8 bits.
            is_decoded = readers and call.width and call not in self._before_layers
            if not (readers and has_own) and not wants_more and not is_decoded:
                self._demand(tail, 8)

    def _demand(self, call: Call, bits: int) -> Activation | int | None:
        """Have the result of `call` quantized if that is of use, and return by what."""
        source = self._source(call, bits)
        # A loop, since a chain of residual sums can be deeper than Python's stack.
        pending = [call]
        while pending:
            call = self._origin(pending.pop())
            if call in self._demanded or call in self._tails or call not in self._on_codes:
                continue
            self._demanded.add(call)
            for maker in call.inputs:
                if not self._runs_as_one(maker, call):
                    self._source(maker, 8)
            pending += call.inputs
        return source

    def _runs_as_one(self, maker: Call, user: Call) -> bool:
        """A clamp joins the step before it, and a chain on one tensor becomes one table."""
        if maker.users != [user] or maker in self._tails or maker not in self._on_codes:
            return False
        return user.kind is Kind.CLAMP or (maker.is_elementwise and user.is_elementwise)

    def _origin(self, call: Call) -> Call:
        while call.kind is Kind.KEEP or _is_relu_after_pooling(call, self._tails):
            call = call.inputs[0]
        return call

    def _source(self, call: Call, bits: int) -> Activation | int | None:
        call = self._origin(call)
        if call.kind is Kind.PACT:
            return call.top
        if call not in self._tails and call.kind not in (Kind.CLAMP, Kind.INTEGER):
            return None
        activation = self.outputs.setdefault(call.identity, Activation())
        activation.bits = max(activation.bits, bits)
        activation.positive_only &= _relu_after_pooling(call) is not None
        return activation


def _readers(call: Call) -> list[Call]:
    """The calls that compute with its values, wherever those were moved."""
    found: list[Call] = []
    moves = [call]
    for move in moves:
        for user in move.users:
            is_move = user.kind is Kind.KEEP or user is _relu_after_pooling(call)
            (moves if is_move else found).append(user)
    return found


def _only_feeds(call: Call, kind: Kind) -> bool:
    return call.kind is not Kind.KEEP and [user.kind for user in call.users] == [kind]


def _tail(layer: Call) -> Call:
    """The last of the calls that run as one with `layer`."""
    for kind in (Kind.NORM, Kind.CLAMP):
        if _only_feeds(layer, kind):
            layer = layer.users[0]
    return layer


def _relu_after_pooling(call: Call) -> Call | None:
    if _only_feeds(call, Kind.KEEP) and (pool := call.users[0]).operator.startswith("max_pool"):
        return pool.users[0] if [user.operator for user in pool.users] == ["relu"] else None
    return None


def _is_relu_after_pooling(call: Call, tails: set[Call]) -> bool:
    if call.operator != "relu" or not (before := call.inputs[0].inputs):
        return False
    return before[0] in tails and _relu_after_pooling(before[0]) is call
