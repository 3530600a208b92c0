"""Raise the precision of the few layers that make the most noise for the time that it costs.

Errors that arise apart add up at the outputs, so each scope's own noise says what raising it gains.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

from qonnx_core.calibration.goal import GOOD, Attempt, Goal
from qonnx_core.placement.costs import UNNOTICED, step_up, time_in
from qonnx_core.placement.graph import Kind
from qonnx_core.placement.rules import Rule, merged

# The share by which that may slow a model down: if it is at risk, and otherwise.
_SPARE_TIME = (0.5, 0.1)
# A round has to gain this many dB. If the model is not at risk, it has to promise twice that, from
# scopes that each make this share of the noise.
_WORTHWHILE, _STANDS_OUT = 1, 0.1
_MOST_ROUNDS = 12
# What one round aims at: for a budget, and otherwise. One step seldom gains more than the latter,
# so a round that aimed higher would also raise layers that later turn out not to matter.
_MOST_DECIBELS = (60, 10)
# The bytes that a weight gains in float.
_FLOAT_GROWTH = 3


def raise_precision(
    first: Attempt, retry: Callable[[Mapping[str, Rule]], Attempt], goal: Goal
) -> Attempt:
    """The attempt to keep. A budget overrules the user's rules, and any limit on the time."""
    has_budget, best, attempt, misses = goal.options.has_budget, first, first, 0
    asked = {} if has_budget else goal.options.rules
    fixed = {scope for scope, rule in asked.items() if rule.mode or rule.input_range}
    for _ in range(_MOST_ROUNDS):
        if (missing := goal.shortfall(attempt)) <= 0 or not attempt.runner.is_repeatable:
            break
        is_urgent = has_budget or (first.is_ruined and attempt.is_at_risk)
        allowed = (1 + _SPARE_TIME[not attempt.is_at_risk]) * first.time
        spare = math.inf if is_urgent else allowed + UNNOTICED * attempt.is_at_risk - attempt.time
        is_optional = not (is_urgent or attempt.is_at_risk)
        if is_optional and (attempt is not first or not _may_gain(attempt)):
            break
        wanted = min(missing, _MOST_DECIBELS[not has_budget])
        steps, gain = _choose(attempt, fixed, wanted, spare, _STANDS_OUT * is_optional)
        if not steps or (not is_urgent and gain < _WORTHWHILE * (1 + is_optional)):
            break
        raised = attempt.raised
        attempt = retry(raised | {s: merged(raised.get(s, Rule()), r) for s, r in steps.items()})
        if has_budget or (attempt.score >= best.score + _WORTHWHILE and not attempt.is_ruined):
            best = attempt
        # One step may gain nothing where the next does, but two such rounds end the search.
        elif not is_urgent and (misses := misses + 1) == 2:
            break
    return best


def _may_gain(attempt: Attempt) -> bool:
    """Whether it is worth ranking the layers of a model that is not at risk."""
    # A raised layer would lose its ranges around swishes, and leave its fused block.
    return attempt.sqnr < GOOD and not attempt.runner.plan.has_ranges_around_swishes


def _choose(
    attempt: Attempt, fixed: set[str], decibels: float, spare_time: float, least_share: float
) -> tuple[dict[str, Rule], float]:
    """A step up for each of some scopes, and how many dB that may gain."""
    steps, costs = dict[str, Rule](), defaultdict[str, float](float)
    weights = sum(node.weight.size for node in attempt.placement.rules if node.weight)
    for node, rule in attempt.placement.rules.items():
        if (layer := attempt.placement.layers.get(node.key)) and node.scope not in fixed:
            bits, target = layer.weight_bits, attempt.placement.options.target
            if (step := step_up(node, rule, bits, target)) == Rule():
                continue
            if least_share and step.mode == "precise" and node.kind is Kind.LINEAR:
                # That gains a single bit, which is too little for a layer that stands out.
                step = merged(step, step_up(node, merged(rule, step), bits, target))
            step = steps.setdefault(node.scope, step)
            # An equal share for each makes fewer scopes cost less.
            extra = max(time_in(node, merged(rule, step)) - time_in(node, rule), 0)
            if step.mode == "float" and node.weight:
                # It takes no time, but room. Each share of the file counts as that share of time.
                extra += _FLOAT_GROWTH * attempt.time * node.weight.size / weights
            costs[node.scope] += extra + attempt.time / len(attempt.placement.rules) / 10
    noise = attempt.runner.noise_by_scope(least_share)
    total = sum(noise.values())
    left, chosen = total, dict[str, Rule]()
    for scope in sorted(steps.keys() & noise, key=lambda s: (-noise[s] / costs[s], s)):
        is_needed = left > total * 10 ** (-decibels / 10)
        if is_needed and noise[scope] > least_share * total and costs[scope] <= spare_time:
            chosen[scope] = steps[scope]
            left, spare_time = left - noise[scope], spare_time - costs[scope]
    if len(chosen) == len({layer.scope for layer in attempt.runner.plan.layers}) and all(
        rule.mode == "float" for rule in chosen.values()
    ):
        chosen.popitem()  # Something has to stay quantized.
    return chosen, 10 * math.log10(total / left) if left > 0 else math.inf
