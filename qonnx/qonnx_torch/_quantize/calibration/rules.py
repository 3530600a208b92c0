"""Match the keys of `rules` to a model's modules."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from qonnx_core.errors import QonnxError
from qonnx_core.placement.matched_rules import MatchedRule, checked_rules
from qonnx_core.placement.rules import Mode, Rule

Rules = Mapping[str | type[nn.Module], Rule | Mode]


def match_rules(model: nn.Module, rules: Rules | None) -> list[MatchedRule]:
    paths, found = {id(module): path for path, module in model.named_modules()}, []
    for key, rule in checked_rules(rules, str | type, "a module's name, a glob or a type"):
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
