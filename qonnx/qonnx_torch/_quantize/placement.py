"""Put quantizers where integer kernels need them, and nowhere else.

Each layer asks for a quantized input, and that demand travels backwards through whatever can run
on codes. A convolution also has its output quantized, since onnxruntime has no integer
convolution with a float output.
"""

from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from qonnx_torch._quantize.dataflow import Call
from qonnx_torch._quantize.operators import LAYERS, Kind
from qonnx_torch._quantize.state import Steps


@dataclass(eq=False)
class Activation:
    module: nn.Module
    name: str = ""
    feeds_layer: bool = False
    # Whether a later ReLU drops the negative values anyway.
    positive_only: bool = False


@dataclass(eq=False)
class Layer:
    module: nn.Module
    name: str = ""
    is_depthwise: bool = False
    has_rounded_weight: bool = False
    # Its input's quantizer, or the largest code of the user's PACT. A shared layer has several.
    sources: list[Activation | int] = field(default_factory=list)


Identity = tuple[int, str]


class Placement:
    """The quantizers of a model, by site."""

    def __init__(self, calls: list[Call]) -> None:
        self.layers: dict[Identity, Layer] = {}
        self.inputs: dict[Identity, Activation] = {}
        self.outputs: dict[Identity, Activation] = {}
        self.steps: dict[Identity, Steps] = {}
        self._demanded: set[Call] = set()
        layers = [call for call in calls if call.kind in LAYERS]
        self._tails = {_tail(layer) for layer in layers}
        for call in layers:
            self._place_around(call)
        self._name(calls)

    @property
    def activations(self) -> list[Activation]:
        return [*self.inputs.values(), *self.outputs.values()]

    def _place_around(self, call: Call) -> None:
        assert call.site is not None
        identity, module = call.site.identity, call.site.module
        source = self._demand(call.inputs[0])
        if source is None:
            source = self.inputs.setdefault(identity, Activation(module))
        if isinstance(source, Activation):
            source.feeds_layer = True
        layer = Layer(module, "", call.is_depthwise, call.has_rounded_weight)
        self.layers.setdefault(identity, layer).sources.append(source)
        tail = _tail(call)
        if call.kind is Kind.CONV and [user.kind for user in tail.users] != [Kind.PACT]:
            self._demand(tail)

    def _demand(self, call: Call) -> Activation | int | None:
        """Have the result of `call` quantized if that is of use, and return by what."""
        source = self._source(call)
        # A loop, since a chain of residual sums can be deeper than Python's stack.
        pending = [call]
        while pending:
            if (call := pending.pop()) in self._demanded or call.kind in (*LAYERS, Kind.OTHER):
                continue
            self._demanded.add(call)
            if call.kind not in (Kind.PACT, Kind.NORM) and call not in self._tails:
                for maker in call.inputs:
                    if not _only_feeds(maker, Kind.CLAMP):
                        self._source(maker)
                pending += call.inputs
        return source

    def _source(self, call: Call) -> Activation | int | None:
        while call.kind is Kind.KEEP or _is_relu_after_pooling(call, self._tails):
            call = call.inputs[0]
        if call.kind is Kind.PACT:
            return call.top
        if call not in self._tails and call.kind not in (Kind.CLAMP, Kind.INTEGER):
            return None
        assert call.site is not None
        activation = Activation(call.site.module, positive_only=True)
        activation = self.outputs.setdefault(call.site.identity, activation)
        activation.positive_only &= _relu_after_pooling(call) is not None
        return activation

    def _name(self, calls: list[Call]) -> None:
        counts = Counter[tuple[int, str]]()
        for call in calls:
            if call.site is None or (identity := call.site.identity) in self.steps:
                continue
            steps = self.steps[identity] = Steps()
            if not any(identity in part for part in (self.layers, self.outputs)):
                continue
            number = counts[identity[0], call.operator]
            counts[identity[0], call.operator] += 1
            stem = f"{call.operator}_{number}" if number else call.operator
            if identity in self.inputs:
                steps["input"] = self.inputs[identity].name = f"{stem}_input"
            if identity in self.layers and not call.has_rounded_weight:
                steps["weight"] = self.layers[identity].name = f"{stem}_weight"
            if identity in self.outputs:
                steps["output"] = self.outputs[identity].name = stem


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
