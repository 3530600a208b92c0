"""The user's rules, once a framework has found the scopes that each key covers."""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any, cast

from qonnx_core.errors import QonnxError
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Mode, Rule, merged, why_ineffective


@dataclass(frozen=True)
class MatchedRule:
    key: str | type
    rule: Rule
    # The nodes that it names, or the modules and those within them.
    scopes: frozenset[str]


def checked_rules(
    rules: object, key_type: type | UnionType, keys: str
) -> Iterator[tuple[Any, Rule]]:
    """The user's dict, with a `Rule` for each bare mode. `keys` says in words what a key is."""
    if not isinstance(rules, Mapping | None):
        raise QonnxError("Expected rules to be a dict, such as {'head': Rule(weight_bits=8)}.")
    for key, rule in (rules or {}).items():
        rule = Rule(mode=cast(Mode, rule)) if isinstance(rule, str) else rule
        if not isinstance(rule, Rule) or not isinstance(key, key_type):
            raise QonnxError(
                f"Expected each rule to go from {keys} to a Rule or a mode, but got "
                f"{key!r}: {rule!r}."
            )
        yield key, rule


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
