"""Quantize a fresh copy of the model: once, or again with each set of rules that a search tries."""

from dataclasses import dataclass, replace

from torch import nn

from qonnx_core.algorithms.calibration import Calibration, CalibrationOptions
from qonnx_core.algorithms.pipeline import run_algorithms
from qonnx_core.algorithms.search import Attempt
from qonnx_core.placement.matched_rules import as_rules, by_scope
from qonnx_core.placement.planner import PlacementOptions
from qonnx_core.placement.rules import Rule
from qonnx_torch._quantize.calibration.batches import Batches
from qonnx_torch._quantize.calibration.planning import place_quantizers
from qonnx_torch._quantize.calibration.rules import match_rules
from qonnx_torch._quantize.calibration.runner import ModelRunner
from qonnx_torch._quantize.checkpoint import make_root
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.methods import MethodFinder
from qonnx_torch._quantize.wrapper import float_copy, wrap_method


@dataclass(frozen=True)
class Attempts:
    model: nn.Module
    batches: Batches
    placement: PlacementOptions
    calibration: CalibrationOptions
    learn_ranges: bool | None

    def __call__(self, raised: dict[str, Rule]) -> Attempt[nn.Module]:
        qmodel, own = float_copy(self.model), self.placement.rules
        # A rule covers the modules within its own, so those get the user's rule once more.
        raised = {
            scope: rule
            for scope, rule in own.items()
            if rule.mode == "float" and any(_is_within(scope, outer) for outer in raised)
        } | raised
        rules = by_scope(match_rules(qmodel, as_rules(raised)), own)
        self._wrap_other_methods(qmodel)
        options = replace(self.placement, rules=rules)
        placement = place_quantizers(qmodel, self.batches, options, self.learn_ranges)
        calibration = Calibration(ModelRunner(qmodel, self.batches), self.calibration)
        run_algorithms(calibration)
        self.batches.calls.remember_in(qmodel)
        make_root(qmodel)
        return Attempt(qmodel, placement, calibration, raised)

    def _wrap_other_methods(self, model: nn.Module) -> None:
        methods = MethodFinder(model)
        self.batches.run(model, self.batches.sample[0], methods)
        for module, name in methods.to_wrap():
            wrap_method(module, name)
            vars(module)[state.RECIPE]["methods"].append(name)


def _is_within(scope: str, outer: str) -> bool:
    return scope != outer and (not outer or scope.startswith(f"{outer}."))
