"""Hold a quantized model to an accuracy budget, and say when its outputs are ruined."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qonnx_core.algorithms.calibration import Calibration
from qonnx_core.algorithms.search import FEW_SCOPES, Attempt, Model, raise_precision
from qonnx_core.algorithms.sqnr import RUINED, compare, worst_score
from qonnx_core.errors import QonnxError
from qonnx_core.placement.rules import Rule
from qonnx_core.text import listed

Metric = Callable[[Any], float]
Retry = Callable[[dict[str, Rule]], Attempt[Model]]

# With fewer than 8 bits, more noise is the price that the user chose to pay.
_RUINED_AT_FEW_BITS = 6
# A rescue starts below the first of these, since new data fares worse than the sample, and aims
# at the last. A large model gets one round below that too, and no further round from the second on.
_AT_RISK, _SAFE, _RESCUED = 20, 22, 25
_RESCUE_ROUNDS = 6
# The raised layers are slower, so they have to gain this many dB.
_WORTHWHILE = 1
# A metric says little about how far there is to go, so a round asks for this many dB.
_METRIC_STEPS = (1.5, 6)


@dataclass(frozen=True)
class Budget:
    min_sqnr: float | None
    metric: Metric | None
    max_drop: float | None

    def __post_init__(self) -> None:
        for name in ("min_sqnr", "max_drop"):
            value = getattr(self, name)
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if value is not None and not (is_number and value < math.inf):
                raise QonnxError(f"Expected {name} to be a finite number, but got {value!r}.")
        if (self.metric is None) != (self.max_drop is None) or not callable(self.metric or len):
            raise QonnxError(
                "Expected metric and max_drop together: a function from a model to a score, where "
                "higher is better, and how far that may fall below the float model's."
            )
        if (self.max_drop or 0) < 0:
            raise QonnxError(f"Expected max_drop to be at least 0, but got {self.max_drop!r}.")

    @property
    def is_given(self) -> bool:
        return self.min_sqnr is not None or self.metric is not None


def keep_accuracy(
    first: Attempt[Model],
    retry: Retry[Model],
    budget: Budget,
    float_model: Model,
    may_rescue: bool = True,
) -> tuple[Attempt[Model], str | None]:
    """The attempt to keep, and a warning if it misses the budget or, without one, is ruined.

    Args:
        first: With the user's rules alone.
        retry: Quantizes the model again, with these rules added by scope.
        budget: It overrules the user's rules, which a rescue does not.
        float_model: For the budget's metric.
        may_rescue: Whether a ruined model may get more precision without a budget.
    """
    if budget.metric is None and budget.min_sqnr is not None and budget.min_sqnr <= 0:
        return first, None
    if budget.is_given:
        return _meet_budget(first, retry, budget, float_model)
    attempt = _rescue(first, retry) if may_rescue and _uses_every_method(first) else first
    return attempt, ruin_warning(attempt.calibration)


def _uses_every_method(attempt: Attempt[Model]) -> bool:
    """Whoever switched a method off gets just that."""
    options, ranges = attempt.placement.options, attempt.calibration.options.ranges
    return options.smoothing and options.bias_correction and ranges == "least_error"


def _meet_budget(
    first: Attempt[Model], retry: Retry[Model], budget: Budget, float_model: Model
) -> tuple[Attempt[Model], str | None]:
    if not first.errors:
        raise QonnxError(
            "An accuracy budget needs float outputs to compare, of the same shapes as in float. "
            "Let `forward` return some, such as the scores before any decoding."
        )
    metric, exact = budget.metric, 0.0
    if metric is not None:
        exact = _score(metric, float_model)
        if not math.isfinite(exact):
            raise QonnxError(f"metric gives {exact} for the float model. It has to be finite.")
    missed = ""

    def shortfall(attempt: Attempt[Model]) -> float:
        nonlocal missed
        sqnr = min((error.sqnr for error in attempt.errors.values()), default=-math.inf)
        if budget.min_sqnr is not None and sqnr < budget.min_sqnr:
            missed = f"min_sqnr={budget.min_sqnr:g}: its worst output has {sqnr:.1f} dB"
            return min(budget.min_sqnr - sqnr, 60)
        allowed = budget.max_drop or 0
        if metric is None or (drop := exact - _score(metric, attempt.model)) <= allowed:
            return 0
        missed = f"max_drop={allowed:g}: the metric falls by {drop:.4g}"
        decibels = 10 * math.log10(drop / allowed) if allowed and drop > 0 else math.inf
        return min(max(decibels, _METRIC_STEPS[0]), _METRIC_STEPS[1])

    attempt, is_met = raise_precision(first, retry, shortfall)
    advice = "Lower the budget, or use the float model."
    warning = f"Even with raised precision, the model misses {missed}. {advice}"
    # A large mean can carry an output past min_sqnr, although its variation is lost.
    asks_for_more = (budget.min_sqnr or 0) >= RUINED
    if is_met:
        return attempt, ruin_warning(attempt.calibration) if asks_for_more else None
    return attempt, warning


def _rescue(first: Attempt[Model], retry: Retry[Model]) -> Attempt[Model]:
    """A noisy 8-bit model with raised precision, if that helps. Any other stays as it is."""
    calibration = first.calibration
    if calibration.plan.has_low_bits:
        return first
    before, is_large = calibration.score, len(calibration.plan.quantizers_by_scope()) > FEW_SCOPES
    if before >= (_RESCUED if is_large else _AT_RISK) or _varies(calibration):
        return first

    best = first

    def shortfall(attempt: Attempt[Model]) -> float:
        nonlocal best
        if (score := attempt.calibration.score) > best.calibration.score:
            best = attempt
        is_safe = is_large and attempt is not first and score >= _SAFE
        return 0 if is_safe else min(_RESCUED - score, 60)

    asked = first.placement.options.rules
    fixed = {scope for scope, rule in asked.items() if rule.mode or rule.input_range}
    rounds = _RESCUE_ROUNDS if before < _AT_RISK else 1
    raise_precision(first, retry, shortfall, fixed, rounds)
    enough = RUINED if before < RUINED else before + _WORTHWHILE
    return best if best.calibration.score >= enough else first


def _is_ruined(calibration: Calibration) -> bool:
    least = _RUINED_AT_FEW_BITS if calibration.plan.has_low_bits else RUINED
    # A few unsure probabilities can look ruined by chance, so their logarithms have to agree.
    return worst_score(calibration.final_errors.values()) < least and calibration.score < least


def _varies(calibration: Calibration) -> bool:
    again = compare(calibration.runner.outputs(()), calibration.float_outputs)
    return worst_score(again.values()) < RUINED + 5


def ruin_warning(calibration: Calibration) -> str | None:
    if not _is_ruined(calibration):
        return None
    if _varies(calibration):
        return (
            "The float model gives other outputs each time for the same batch, so quantize cannot "
            "measure its own error. If the model keeps a state, let `forward` reset it."
        )
    name, error = min(calibration.final_errors.items(), key=lambda item: item[1].score)
    state = f"has an SQNR of only {min(error.sqnr, error.centred_sqnr):.1f} dB against float"
    if error.broken:
        state = f"has {error.broken} NaN or infinite values that float has not"
    ranked = sorted(calibration.scores_alone.items(), key=lambda item: item[1])
    worst = listed([f"'{scope}' ({score:.1f} dB alone)" for scope, score in ranked[:3]])
    remedy = (
        "more bits, train the model"
        if calibration.plan.has_low_bits
        else ('a rule such as "precise" or "float"')
    )
    return (
        f"Quantization has ruined the model: '{name}' {state}. The worst layers are {worst}. Give "
        f"them {remedy}, or pass min_sqnr={_RESCUED} to have such rules chosen."
    )


def _score(metric: Metric, model: object) -> float:
    score = metric(model)
    try:
        return float(score)
    except (TypeError, ValueError, RuntimeError):
        raise QonnxError(
            f"Expected metric to return one number, but got a {type(score).__name__}."
        ) from None
