"""`Rule`: what to do with some layers, and which rule holds for each."""

import math
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

from qonnx_core.arguments import check_integer
from qonnx_core.errors import QonnxError
from qonnx_core.placement.graph import (
    LAYERS,
    WITH_WEIGHT,
    Kind,
    Node,
    after_a_layer,
    before_a_layer,
)
from qonnx_core.scheme.blocks import BLOCK_SIZES, DEFAULT_BLOCK
from qonnx_core.targets.target import Target

Mode = Literal["static", "precise", "dynamic", "blockwise", "weight_only", "float"]

# A smaller weight with no integer kernel saves too few bytes to be worth its error.
_LARGE_WEIGHT = 2**14


class _Ternary(int):
    """It counts as 2 bits, of which three codes are used."""

    def __repr__(self) -> str:
        return "'ternary'"

    def __str__(self) -> str:
        return "ternary"


def is_ternary(bits: object) -> bool:
    return isinstance(bits, _Ternary)


def checked_bits(name: str, bits: object) -> int:
    if name == "weight_bits" and str(bits) == "ternary":
        return _Ternary(2)
    return check_integer(name, bits, 1, 16)


@dataclass(frozen=True, kw_only=True, repr=False)
class Rule:
    """Settings for the layers in some modules. Those left as None stay as they are.

    Attributes:
        weight_bits: From 1 to 16, or "ternary" for the codes -1, 0 and 1.
        activation_bits: From 1 to 16, for the layer's input.
        mode: "static" has a calibrated range for the input, and "dynamic" finds one on each call.
            "precise" is static, but slower and closer to float: the layer has a smoothed input of
            its own, a float result, and gives up no bit. "blockwise" rounds a Linear's input
            to int8 as it runs, with a scale for each group. "weight_only" leaves the input in
            float, and "float" the whole layer.
        input_range: The lowest and highest input, in place of a calibrated range. With `(0, 1)`,
            `frames / 255` enter without loss.
        group_size: Give the weight of a Linear or an Embedding a scale for each run of this many
            inputs. The mode is then "blockwise" where the target has that for this size, and
            otherwise "weight_only", unless a rule names another.
    """

    weight_bits: int | None = None
    activation_bits: int | None = None
    mode: Mode | None = None
    input_range: tuple[float, float] | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("weight_bits", "activation_bits"):
            if (bits := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked_bits(name, bits))
        if (size := self.group_size) is not None:
            object.__setattr__(self, "group_size", check_integer("group_size", size, 2, 2**16))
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


def complete_rules(
    nodes: list[Node], default: Rule, own: Mapping[str, Rule], target: Target
) -> dict[Node, Rule]:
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
        if not node.weight.is_matrix:
            asked = replace(asked, group_size=None)
        rule = merged(default if node in inner else outer, asked)
        if node.kind is Kind.WEIGHT_ONLY:
            is_asked = asked.mode or asked.weight_bits or asked.group_size
            if rule.mode == "float" or not (is_asked or node.weight.size >= _LARGE_WEIGHT):
                continue
            rule = replace(rule, mode="weight_only")
        elif asked.group_size and asked.mode is None:
            has_kernel = asked.group_size in BLOCK_SIZES and target.multiplies_in_blocks
            rule = (
                _in_blocks(node, rule, target) if has_kernel else replace(rule, mode="weight_only")
            )
        elif rule.mode == "blockwise" and asked.mode is None and _needs_a_range(asked):
            rule = replace(rule, mode="static")
        elif rule.mode == "blockwise":
            rule = _in_blocks(node, rule, target)
        if not node.is_observed and rule.mode in ("static", "precise"):
            rule = replace(rule, mode=_mode_without_data(node, rule, target))
        if rule.mode == "dynamic" and (rule.activation_bits or 8) > 8:
            raise QonnxError("A dynamic layer takes at most 8 activation bits. Lower them.")
        bits = rule.weight_bits or 8
        if rule.mode != "float" and rule.group_size and (is_ternary(bits) or not 2 <= bits <= 8):
            raise QonnxError(
                f"Weights in groups take at least 2 and at most 8 bits, not {bits}. Use other "
                'bits, or the mode "static" without a group_size.'
            )
        rules[node] = rule
    return rules


def _needs_a_range(rule: Rule) -> bool:
    has_other_bits = rule.activation_bits not in (None, 8) or (rule.weight_bits or 8) > 8
    return has_other_bits or rule.input_range is not None


def _in_blocks(node: Node, rule: Rule, target: Target) -> Rule:
    """Only a Linear whose weight is ours to round can be blockwise."""
    assert node.weight is not None
    if node.kind is not Kind.LINEAR or node.weight.is_rounded or not node.weight.is_matrix:
        return replace(rule, mode="weight_only" if rule.group_size else "static")
    size = rule.group_size or DEFAULT_BLOCK
    if not target.multiplies_in_blocks:
        raise QonnxError(f'{target.name} has no "blockwise" layers. Use the mode "weight_only".')
    if size not in BLOCK_SIZES:
        raise QonnxError(f'A "blockwise" layer needs a group_size among {BLOCK_SIZES}, not {size}.')
    return replace(rule, mode="blockwise", group_size=size, activation_bits=8)


def _mode_without_data(node: Node, rule: Rule, target: Target) -> Mode:
    """One range for all channels would ruin many depthwise layers."""
    assert node.weight is not None
    fits = node.weight.groups == 1 and (rule.activation_bits or 8) <= 8
    return "dynamic" if fits and target.rounds_as_it_runs else "weight_only"


def why_ineffective(
    rule: Rule, covered: list[Node], rules: Mapping[Node, Rule], quantized: Container[Hashable]
) -> str | None:
    """What keeps `rule` from doing as it says to the nodes that it covers, if anything does.

    `quantized` has the keys of the nodes whose results are rounded.
    """
    layers = [node for node in covered if node.kind in WITH_WEIGHT]
    if not layers and rule.mode == "float" and not any(n.key in quantized for n in covered):
        return None
    if not layers:
        return (
            "rules act on layers with a weight, and it covers none that ran on the first batch. "
            "Name the layer that reads this module's result"
        )
    rounded = [n for n in layers if n in rules and rules[n].mode != "float"]
    modes = {rules[node].mode for node in rounded}
    weights = [n.weight for n in rounded if n.weight and not n.weight.is_rounded]
    if rule.mode in ("static", "precise", "dynamic") and not any(n.kind in LAYERS for n in layers):
        return f"its layers have no {rule.mode} kernel, so only their weights are rounded"
    if rule.mode == "float":
        return None
    if rule.mode in ("static", "precise") and not any(node.is_observed for node in layers):
        return f"a {rule.mode} layer needs calibration data, and a place outside loops and branches"
    if rule.mode == "blockwise" and rule.mode not in modes:
        return "only a Linear whose weight is still to be rounded can be blockwise"
    if rule.weight_bits and not weights:
        return "weight_bits reaches no weight that is to be rounded"
    if rule.group_size and not any(weight.is_matrix for weight in weights):
        return "group_size applies to the weights of Linear and Embedding layers only"
    if rule.activation_bits and not modes & {"static", "precise", "dynamic"}:
        if "blockwise" in modes:
            return None if rule.activation_bits == 8 else "a blockwise layer's input has 8 bits"
        return "activation_bits reaches no layer whose input is rounded"
    if rule.input_range and not modes & {"static", "precise"}:
        return 'input_range needs a layer in the mode "static" or "precise"'
    return None
