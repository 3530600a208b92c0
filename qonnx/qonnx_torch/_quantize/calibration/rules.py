"""Match the keys of `rules` to a model's modules."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from qonnx_core.errors import QonnxError
from qonnx_core.placement.matched_rules import MatchedRule
from qonnx_core.placement.rules import Mode, Rule

Rules = Mapping[str | type[nn.Module], Rule | Mode]


def match_rules(model: nn.Module, rules: Rules | None) -> list[MatchedRule]:
    if not isinstance(rules, Mapping | None):
        raise QonnxError("Expected rules to be a dict, such as {'head': Rule(weight_bits=8)}.")
    paths, found = {id(module): path for path, module in model.named_modules()}, []
    for key, rule in (rules or {}).items():
        rule = Rule(mode=rule) if isinstance(rule, str) else rule
        if not isinstance(rule, Rule) or not isinstance(key, str | type):
            raise QonnxError(
                "Expected each rule to go from a module's name, a glob or a type to a Rule or a "
                f"mode, but got {key!r}: {rule!r}."
            )
        matched = [
            module
            for path, module in model.named_modules(remove_duplicate=False)
            if (fnmatchcase(path, key) if isinstance(key, str) else isinstance(module, key))
        ]
        if not matched:
            raise QonnxError(f"The rule for {key!r} matches no module. See model.named_modules().")
        scopes = frozenset(paths[id(inner)] for module in matched for inner in module.modules())
        found.append(MatchedRule(key, rule, scopes))
    return found
