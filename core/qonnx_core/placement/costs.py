"""Roughly how long a layer takes under a rule, and the next rule that is more precise."""

import math

from qonnx_core.placement.graph import LAYERS, Kind, Node
from qonnx_core.placement.rules import Rule
from qonnx_core.targets.target import Target

# Times are in 8-bit products. This is that of one product in each mode.
_PRODUCT = {"static": 1, "dynamic": 1, "precise": 1.5, "weight_only": 3, "float": 3}
# And this that of each value that a layer reads or writes: as a code, and as a float.
_CODE, _FLOAT = 10, 100
# About a tenth of a millisecond.
UNNOTICED = 1e7


def time_in(node: Node, rule: Rule) -> float:
    assert node.weight is not None
    if node.kind not in LAYERS:
        return 1
    results, mode = math.prod(node.shape), rule.mode or "static"
    products = results * node.weight.size // node.weight.output_channels
    if mode in ("static", "precise") and (rule.activation_bits or 8) > 8:
        mode, products = "precise", 2 * products
    values = results + math.prod(node.inputs[0].shape)
    # A Linear's input and result are mostly floats in any mode.
    is_on_codes = mode == "static" and node.kind is Kind.CONV
    return products * _PRODUCT[mode] + values * (_CODE if is_on_codes else _FLOAT)


def step_up(node: Node, rule: Rule, weight_bits: int, target: Target) -> Rule:
    """To 8 bits, to "precise", to 16-bit inputs where those run in integers, and then to float."""
    assert node.weight is not None
    low_input = rule.mode != "weight_only" and (rule.activation_bits or 8) < 8
    low_weight = 0 < weight_bits < 8
    if low_input or low_weight:
        return Rule(weight_bits=8 if low_weight else None, activation_bits=8 if low_input else None)
    # A "precise" grouped convolution would run in float too, and gain little.
    if rule.mode == "static" and node.weight.groups == 1:
        return Rule(mode="precise")
    is_narrow = rule.mode == "precise" and (rule.activation_bits or 8) == 8 and not rule.input_range
    if (
        is_narrow
        and node.kind is Kind.CONV
        and node.weight.groups == 1
        and target.takes_two_bytes()
    ):
        return Rule(activation_bits=16)
    return Rule(mode="float" if rule.mode == "weight_only" else "weight_only")
