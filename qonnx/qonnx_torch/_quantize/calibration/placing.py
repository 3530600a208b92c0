"""Make a fresh copy of the model, with quantizers that are still to be calibrated."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from qonnx_core.placement.matched_rules import as_rules, by_scope
from qonnx_core.placement.options import Options
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Rule
from qonnx_torch._quantize.calibration.batches import Batches
from qonnx_torch._quantize.calibration.planning import place_quantizers
from qonnx_torch._quantize.calibration.rules import match_rules
from qonnx_torch._quantize.calibration.runner import ModelRunner
from qonnx_torch._quantize.checkpoint import make_root
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.methods import MethodFinder
from qonnx_torch._quantize.wrapper import float_copy, wrap_method


def placed_copy(
    model: nn.Module,
    batches: Batches,
    learn_ranges: bool | None,
    options: Options,
    raised: Mapping[str, Rule],
) -> tuple[Placement, ModelRunner]:
    qmodel, own = float_copy(model), options.rules
    # A rule covers the modules within its own, so those get the user's rule once more.
    kept = {
        scope: rule
        for scope, rule in own.items()
        if rule.mode == "float" and any(_is_within(scope, outer) for outer in raised)
    }
    rules = by_scope(match_rules(qmodel, as_rules({**kept, **raised})), own)
    batches.run(qmodel, batches.first, methods := MethodFinder(qmodel))
    for module, name in methods.to_wrap():
        wrap_method(module, name)
        vars(module)[state.RECIPE]["methods"].append(name)
    placement, stored = place_quantizers(
        qmodel, batches, replace(options, rules=rules), learn_ranges
    )
    make_root(qmodel)
    return placement, ModelRunner(qmodel, stored, batches)


def _is_within(scope: str, outer: str) -> bool:
    return scope != outer and (not outer or scope.startswith(f"{outer}."))
