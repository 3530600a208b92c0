"""`Rule`: what to do with some layers, and which rule holds for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

from qonnx_core.arguments import check_integer
from qonnx_core.errors import QonnxError
from qonnx_core.placement.graph import (
    WITH_WEIGHT,
    Kind,
    Node,
    after_a_layer,
    before_a_layer,
)

Mode = Literal["static", "precise", "dynamic", "weight_only", "float"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Rule:
    """Settings for the layers in some modules. Those left as None stay as they are.

    Attributes:
        weight_bits: From 2 to 16.
        activation_bits: From 2 to 16, for the layer's input.
        mode: "static" has a calibrated range for the input, and "dynamic" finds one on each call.
            "precise" is static, but slower and closer to float: the layer has a smoothed input of
            its own, a float result, and gives up no bit. "weight_only" leaves the input in
            float, and "float" the whole layer.
        input_range: The lowest and highest input, in place of a calibrated range. With `(0, 1)`,
            `frames / 255` enter without loss.
    """

    weight_bits: int | None = None
    activation_bits: int | None = None
    mode: Mode | None = None
    input_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name, most in (("weight_bits", 16), ("activation_bits", 16)):
            if (number := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, number, 2, most))
        if self.mode not in (None, *get_args(Mode)):
            raise QonnxError(f"Expected mode to be one of {get_args(Mode)}, not {self.mode!r}.")
        if self.input_range is not None:
            try:
                low, high = map(float, self.input_range)
            except (TypeError, ValueError):
                low = high = math.nan
            if not -math.inf < low <= 0 <= high < math.inf or low == high:
                raise QonnxError(
                    "Expected input_range to be (low, high) with zero in it, since a convolution "
                    f"pads with zero, but got {self.input_range!r}."
                )

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{k}={v!r}' for k, v in _given(self).items())})"


def merged(*rules: Rule) -> Rule:
    """Field by field, the later winning."""
    return Rule(**{name: value for rule in rules for name, value in _given(rule).items()})  # type: ignore[arg-type]


def _given(rule: Rule) -> dict[str, object]:
    return {name: value for name, value in vars(rule).items() if value is not None}


def complete_rules(nodes: list[Node], default: Rule, own: Mapping[str, Rule]) -> dict[Node, Rule]:
    """A rule with bits and a mode for each layer, from the default and that of its scope."""
    inner = after_a_layer(nodes) & before_a_layer(nodes)
    outer = replace(
        default,
        weight_bits=max(default.weight_bits or 8, 8),
        activation_bits=max(default.activation_bits or 8, 8),
    )
    rules = {}
    for node in nodes:
        if node.kind not in WITH_WEIGHT or node.weight is None:
            continue
        asked = own.get(node.scope, Rule())
        is_inner = node in inner or node.kind is Kind.WEIGHT_ONLY
        rule = merged(default if is_inner else outer, asked)
        if node.kind is Kind.WEIGHT_ONLY and rule.mode != "weight_only":
            continue
        if rule.mode == "dynamic" and (rule.activation_bits or 8) > 8:
            raise QonnxError("A dynamic layer takes at most 8 activation bits. Lower them.")
        rules[node] = rule
    return rules
