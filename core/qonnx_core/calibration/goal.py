"""Judge an attempt: by the user's accuracy budget, or else by whether the model is good."""

import math
from dataclasses import dataclass
from functools import cached_property

from qonnx_core.calibration.runner import Runner
from qonnx_core.calibration.sqnr import OutputError, worst_score
from qonnx_core.errors import QonnxError
from qonnx_core.placement.costs import time_in
from qonnx_core.placement.options import Options
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Rule

# Without a budget, an 8-bit model is raised towards the first of these dB. Below the second, it is
# at risk.
GOOD, _AT_RISK = 25, 20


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
    def sqnr(self) -> float:
        return min((error.sqnr for error in self.errors.values()), default=math.inf)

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
        if not attempt.errors and options.min_sqnr:
            raise QonnxError(
                "The accuracy budget min_sqnr needs outputs to compare, of the same shapes as in "
                "float. Let the model return some, such as the scores before any decoding, or "
                "pass a metric."
            )
        if (missing := (options.min_sqnr or -math.inf) - attempt.sqnr) > 0:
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
        if options.min_sqnr and (sqnr := attempt.sqnr) < options.min_sqnr:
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
