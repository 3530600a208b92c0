"""Raise the precision of the few layers that make the most noise for the time that it costs.

Errors that arise apart add up at the outputs, so each scope's own noise says what raising it gains.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from qonnx_core.algorithms.runner import Runner
from qonnx_core.algorithms.sqnr import OutputError, worst_score
from qonnx_core.errors import QonnxError
from qonnx_core.placement.costs import UNNOTICED, step_up, time_in
from qonnx_core.placement.graph import Kind
from qonnx_core.placement.options import Options
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Rule, merged

# Without a budget, an 8-bit model is raised towards the first of these dB. Below the second, it is
# at risk.
GOOD, _AT_RISK = 25, 20
# The share by which that may slow it down: if it is at risk, and otherwise.
_SPARE_TIME = (0.5, 0.1)
# A round has to gain this many dB. If the model is not at risk, it has to promise twice that, from
# scopes that each make this share of the noise.
_WORTHWHILE, _STANDS_OUT = 1, 0.1
_MOST_ROUNDS = 12


@dataclass(eq=False)
class Attempt:
    """A model that was quantized with the rules in `raised`, by scope, after the user's."""

    placement: Placement
    runner: Runner
    raised: dict[str, Rule]
    errors: dict[str, OutputError]

    @property
    def score(self) -> float:
        return worst_score(self.errors.values())

    @property
    def is_ruined(self) -> bool:
        return any(error.is_ruined for error in self.errors.values())

    @property
    def is_at_risk(self) -> bool:
        errors = self.errors.values()
        return any(x.is_ruined or (x.score < _AT_RISK and not x.keeps_classes) for x in errors)

    @cached_property
    def time(self) -> float:
        return sum(time_in(node, rule) for node, rule in self.placement.rules.items())


class Goal:
    """The user's budget, or else a model that is good."""

    def __init__(self, options: Options, float_model: object) -> None:
        self.options, self._float_model = options, float_model
        self._drops: dict[Attempt, float] = {}

    def shortfall(self, attempt: Attempt) -> float:
        """In dB. It is met at 0 or less."""
        options = self.options
        if not options.has_budget:
            is_final = options.accepts_any_noise or options.is_distributed
            return 0 if is_final or attempt.runner.plan.has_low_bits else GOOD - attempt.score
        if not attempt.errors:
            raise QonnxError(
                "An accuracy budget needs outputs to compare, of the same shapes as in float. "
                "Let the model return some, such as the scores before any decoding."
            )
        if (missing := (options.min_sqnr or -math.inf) - _least_sqnr(attempt)) > 0:
            return missing
        if options.max_drop is None or (drop := self._drop(attempt)) <= options.max_drop:
            return 0
        # A metric says little about how far there is to go.
        return min(max(10 * math.log10(drop / max(options.max_drop, drop / 4)), 1.5), 6)

    def missed(self, attempt: Attempt) -> str:
        """How the attempt misses the user's budget, if it does."""
        options = self.options
        if not options.has_budget or self.shortfall(attempt) <= 0:
            return ""
        if options.min_sqnr and (sqnr := _least_sqnr(attempt)) < options.min_sqnr:
            return f"min_sqnr={options.min_sqnr:g}: its worst output has {sqnr:.1f} dB"
        return f"max_drop={options.max_drop:g}: the metric falls by {self._drop(attempt):.4g}"

    def _drop(self, attempt: Attempt) -> float:
        if attempt not in self._drops:
            drop = self._float_score - self._score(attempt.runner.model)
            self._drops = {attempt: math.inf if math.isnan(drop) else drop}
        return min(self._drops[attempt], 1e300)

    @cached_property
    def _float_score(self) -> float:
        if not math.isfinite(score := self._score(self._float_model)):
            raise QonnxError(f"metric gives {score} for the float model. It has to be finite.")
        return score

    def _score(self, model: object) -> float:
        assert self.options.metric is not None
        score = self.options.metric(model)
        try:
            return float(score)
        except (TypeError, ValueError, RuntimeError):
            raise QonnxError(
                f"Expected metric to return one number, but got a {type(score).__name__}."
            ) from None


def _least_sqnr(attempt: Attempt) -> float:
    return min(error.sqnr for error in attempt.errors.values())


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
        steps, gain = _choose(attempt, fixed, min(missing, 60), spare, _STANDS_OUT * is_optional)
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
    return _least_sqnr(attempt) < GOOD and not attempt.runner.plan.has_ranges_around_swishes


def _choose(
    attempt: Attempt, fixed: set[str], decibels: float, spare_time: float, least_share: float
) -> tuple[dict[str, Rule], float]:
    """A step up for each of some scopes, and how many dB that may gain."""
    steps, costs = dict[str, Rule](), defaultdict[str, float](float)
    for node, rule in attempt.placement.rules.items():
        if (layer := attempt.placement.layers.get(node.key)) and node.scope not in fixed:
            step = step_up(node, rule, layer.weight_bits, attempt.placement.options.target)
            if least_share and step.mode == "precise" and node.kind is Kind.LINEAR:
                # That gains a single bit, which is too little for a layer that stands out.
                step = Rule(mode="weight_only")
            step = steps.setdefault(node.scope, step)
            # An equal share for each makes fewer scopes cost less.
            extra = max(time_in(node, merged(rule, step)) - time_in(node, rule), 0)
            costs[node.scope] += extra + attempt.time / len(attempt.placement.rules) / 10
    noise = attempt.runner.noise_by_scope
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
