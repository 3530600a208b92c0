"""Match the keys of `rules` to a model's modules."""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from qonnx_core.errors import QonnxError
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Mode, Rule, merged, why_ineffective

Rules = Mapping[str | type[nn.Module], Rule | Mode]


@dataclass(frozen=True)
class MatchedRule:
    key: str | type
    rule: Rule
    # The paths of the modules that it names, and of those within them.
    scopes: frozenset[str]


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


def by_scope(rules: list[MatchedRule], earlier: Mapping[str, Rule]) -> dict[str, Rule]:
    found = dict(earlier)
    for each in rules:
        found |= {scope: merged(found.get(scope, Rule()), each.rule) for scope in each.scopes}
    return found


def as_rules(by_path: Mapping[str, Rule]) -> dict[Any, Rule]:
    """With each module before those within it, so that theirs win."""
    return {glob.escape(path): by_path[path] for path in sorted(by_path)}


def ineffective_rules(rules: list[MatchedRule], placement: Placement) -> Iterator[str]:
    """A warning for each rule that does not do what it says."""
    for index, each in enumerate(rules):
        # Where a later rule sets the mode, the user has overruled this one.
        overruled = {
            scope for later in rules[index + 1 :] if later.rule.mode for scope in later.scopes
        }
        covered = [node for node in placement.nodes if node.scope in each.scopes]
        if any(node.weight for node in covered) and all(
            node.scope in overruled for node in covered if node.weight
        ):
            continue
        if reason := why_ineffective(each.rule, covered, placement.rules, placement.outputs):
            key = each.key.__name__ if isinstance(each.key, type) else repr(each.key)
            yield f"The rule for {key} does not have its full effect: {reason}."
