"""Match the keys of `rules` to the nodes of a file."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.placement.matched_rules import MatchedRule, checked_rules
from qonnx_core.placement.rules import Mode, Rule
from qonnx_runtime._quantize.folding import WRITTEN_AS

Rules = Mapping[str, Rule | Mode]


def match_rules(graph: ir.Graph, rules: Rules | None) -> list[MatchedRule]:
    found = []
    for key, rule in checked_rules(rules, str, "a node's name, a glob or an operator"):
        if not (
            scopes := frozenset(str(node.name) for node in graph.all_nodes() if _matches(node, key))
        ):
            raise QonnxError(
                f"The rule for {key!r} matches no node. `qonnx inspect` lists the layers' names."
            )
        found.append(MatchedRule(key, rule, scopes))
    return found


def _matches(node: ir.Node, key: str) -> bool:
    operator = node.metadata_props.get(WRITTEN_AS, node.op_type)
    return key in (node.name, operator) or fnmatchcase(str(node.name), key)
