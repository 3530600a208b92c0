"""Mixed precision: raise that of the fewest, cheapest layers that let a model meet a goal.

Errors that arise apart add up at the outputs. So the noise of each scope alone says which to
raise. The model is then quantized with those rules and measured, until it is good enough.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Generic, TypeVar

from qonnx_core.algorithms.calibration import Calibration
from qonnx_core.algorithms.sqnr import OutputError, noise_share
from qonnx_core.placement.graph import LAYERS, Node
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Rule, merged

Model = TypeVar("Model")

_MOST_ROUNDS, _MOST_UNDOINGS = 16, 4
# In a model with more scopes than this, a brief search raises half of them at most.
FEW_SCOPES = 8
# It then takes only those with this many times the usual noise for their cost, and only if they
# make this share of all noise.
_OUTSTANDING, _FELT = 3, 1 / 4
# Aiming this many dB beyond the goal saves rounds.
_OVERSHOOT = 0.5
_NEXT_MODE = {
    "static": Rule(mode="precise"),
    "dynamic": Rule(mode="weight_only"),
    "precise": Rule(mode="weight_only"),
    "weight_only": Rule(mode="float"),
}


@dataclass(eq=False)
class Attempt(Generic[Model]):
    """A model that was quantized with the rules in `raised`, by scope, on top of the user's."""

    model: Model
    placement: Placement
    calibration: Calibration
    raised: dict[str, Rule]

    @property
    def errors(self) -> dict[str, OutputError]:
        return self.calibration.final_errors


def raise_precision(
    attempt: Attempt[Model],
    retry: Callable[[dict[str, Rule]], Attempt[Model]],
    shortfall: Callable[[Attempt[Model]], float],
    fixed: Collection[str] = (),
    brief_rounds: int = 0,
) -> tuple[Attempt[Model], bool]:
    """The last attempt, and whether it meets the goal.

    Args:
        attempt: The first.
        retry: Quantizes the model with these rules added.
        shortfall: By how many dB an attempt misses the goal. It is met at 0 or less.
        fixed: The scopes to leave as they are.
        brief_rounds: For a brief search, which leaves most of a large model as it is, how many
            rounds it may take.
    """
    if (missing := shortfall(attempt)) <= 0:
        return attempt, True
    costs, scores = _costs(attempt.placement), attempt.calibration.scores_alone
    # For each scope, its rule before it was last raised, and what that was worth.
    undo: dict[str, tuple[Rule | None, float]] = {}
    chosen: list[str] = []
    for _ in range(brief_rounds or _MOST_ROUNDS):
        if missing <= 0:
            break
        if brief_rounds:
            # A raised layer changes its neighbours' quantizers, and so which of them stand out.
            scores = attempt.calibration.scores_alone
        elif chosen:
            left = {layer.scope for layer in attempt.calibration.plan.layers}
            scores = {s: scores[s] for s in scores if s in left}
            scores |= attempt.calibration.measure_alone(chosen)
        steps = {s: rule for s, rule in _next_rules(attempt.placement).items() if s not in fixed}
        noise = {scope: noise_share(score) for scope, score in scores.items()}
        chosen = _choose(noise, costs, steps, 10 ** (-(missing + _OVERSHOOT) / 10))
        if len(chosen) == len(scores) and all(steps[s].mode == "float" for s in chosen):
            chosen.pop()  # Something has to stay quantized.
        if brief_rounds and len(costs) > FEW_SCOPES:
            chosen = _outstanding(noise, costs, chosen)
            if len({*attempt.raised, *chosen}) > max(len(costs) / 2, FEW_SCOPES):
                break
        if not chosen:
            break
        raised = attempt.raised
        undo |= {s: (raised.get(s), noise[s] / costs[s]) for s in chosen}
        attempt = retry(raised | {s: merged(raised.get(s, Rule()), steps[s]) for s in chosen})
        missing = shortfall(attempt)
    if missing > 0 or brief_rounds:
        return attempt, missing <= 0
    for scope in sorted(undo, key=lambda s: undo[s][1])[: min(_MOST_UNDOINGS, len(undo) - 1)]:
        rules = {s: r for s, r in (attempt.raised | {scope: undo[scope][0]}).items() if r}
        if shortfall(cheaper := retry(rules)) > 0:
            break
        attempt = cheaper
    return attempt, True


def _choose(
    noise: dict[str, float], costs: dict[str, float], allowed: Collection[str], share: float
) -> list[str]:
    """Scopes without whose noise only this share is left, those with most for their cost first."""
    excess, chosen = (1 - share) * sum(noise.values()), []
    for scope in sorted(noise, key=lambda s: -noise[s] / costs[s]):
        if excess > 0 and scope in allowed and noise[scope]:
            chosen.append(scope)
            excess -= noise[scope]
    # A large one that came late may make earlier ones needless.
    for scope in chosen[-2::-1]:
        if excess + noise[scope] <= 0:
            chosen.remove(scope)
            excess += noise[scope]
    return chosen


def _outstanding(noise: dict[str, float], costs: dict[str, float], among: list[str]) -> list[str]:
    total = sum(noise.values())
    usual = total / sum(costs.values())
    found = [scope for scope in among if noise[scope] > _OUTSTANDING * usual * costs[scope]]
    return found if sum(noise[scope] for scope in found) > _FELT * total else []


def _costs(placement: Placement) -> dict[str, float]:
    """Each scope's share of all products, plus an equal share, so that fewer scopes cost less."""
    products = Counter[str]()
    for node in placement.rules:
        products[node.scope] += _products(node)
    total = max(products.total(), 1)
    return {scope: count / total + 1 / len(products) for scope, count in products.items()}


def _products(node: Node) -> int:
    if node.weight is None or node.kind not in LAYERS:
        return 0
    return math.prod(node.shape) * node.weight.size // node.weight.output_channels


def _next_rules(placement: Placement) -> dict[str, Rule]:
    """For each scope, the next step up: to 8 bits, and then through the modes to float."""
    steps: dict[str, Rule] = {}
    for node, rule in placement.rules.items():
        if (layer := placement.layers.get(node.key)) is None:
            continue
        low_input = rule.mode != "weight_only" and (rule.activation_bits or 8) < 8
        low_weight = 0 < layer.weight_bits < 8
        if low_input or low_weight:
            steps[node.scope] = Rule(
                weight_bits=8 if low_weight else None, activation_bits=8 if low_input else None
            )
        else:
            mode = rule.mode or "static"
            # A "precise" grouped convolution would run in float too, and gain little.
            if mode == "static" and node.weight is not None and node.weight.groups > 1:
                mode = "precise"
            steps.setdefault(node.scope, _NEXT_MODE[mode])
    return steps
