"""Roughly how long a layer takes under a rule, and the next rule that is more precise."""

import math

from qonnx_core.placement.graph import LAYERS, Kind, Node
from qonnx_core.placement.rules import Rule
from qonnx_core.targets.target import Target

# Times are in 8-bit products. In each mode, those of one product, and of each value that a
# convolution reads or writes.
_TIMES = {
    "static": (1, 10),
    "precise": (1.5, 30),
    "two_bytes": (2, 30),
    "dynamic": (1, 100),
    "blockwise": (1.3, 100),
    "weight_only": (3, 100),
    "float": (3, 100),
}
# About a tenth of a millisecond.
UNNOTICED = 1e7


def time_in(node: Node, rule: Rule) -> float:
    assert node.weight is not None
    if node.kind not in LAYERS:
        return 1
    results, mode = math.prod(node.shape), str(rule.mode or "static")
    products = results * node.weight.size // node.weight.output_channels
    if mode in ("static", "precise") and (rule.activation_bits or 8) > 8:
        mode = "two_bytes"
    values = results + math.prod(node.inputs[0].shape)
    # A Linear's input and result are mostly floats in any mode.
    return (
        products * _TIMES[mode][0] + values * _TIMES[mode if node.kind is Kind.CONV else "float"][1]
    )


def step_up(node: Node, rule: Rule, weight_bits: int, target: Target) -> Rule:
    """To 8 bits, to "precise", to two-byte inputs where those run in integers, then to float.

    The rule is empty if there is no further step.
    """
    assert node.weight is not None
    low_input = rule.mode != "weight_only" and (rule.activation_bits or 8) < 8
    low_weight = 0 < weight_bits < 8
    if low_input or low_weight:
        return Rule(weight_bits=8 if low_weight else None, activation_bits=8 if low_input else None)
    if target.rounds_every_result:
        can_widen = rule.mode != "weight_only" and (rule.activation_bits or 8) < 16
        return Rule(activation_bits=16 if can_widen else None)
    # A "precise" grouped convolution would run in float too, and gain little.
    if rule.mode == "static" and node.weight.groups == 1:
        return Rule(mode="precise")
    is_narrow = rule.mode == "precise" and (rule.activation_bits or 8) == 8 and not rule.input_range
    # As many bits as keep every sum within int32, whatever the weights.
    bits = min(24 - (node.weight.size // node.weight.output_channels).bit_length(), 16)
    if is_narrow and node.weight.groups == 1 and target.takes_two_bytes and bits > 8:
        return Rule(activation_bits=bits)
    return Rule(mode="float" if rule.mode == "weight_only" else "weight_only")
