"""From a rounding step, find where its quantizer ends and which module it belongs to."""

import heapq
from collections.abc import Container
from itertools import accumulate

import torch
from torch import fx

from qonnx_core.graph.traits import Trait
from qonnx_core.scheme.term import LEVEL, TO_WHOLE, Term, X
from qonnx_torch._export.capture.program import module_of
from qonnx_torch._export.capture.rounding import dtype_of, operator_of, reads_values
from qonnx_torch._export.recognize.symbolic.dataflow import has_trait
from qonnx_torch._export.recognize.symbolic.formulas import Formulas


def possible_ends(step: fx.Node, formulas: Formulas, barriers: Container[fx.Node]) -> list[fx.Node]:
    """The nodes through which alone the result of `step` goes on, the likeliest end first."""
    source, passed, ends, pending = formulas.of(step).source, [], [], [step]
    while pending and formulas.of(node := heapq.heappop(pending)).source is source:
        passed.append(node)
        if not pending:
            ends.append(node)
        if node in barriers:
            break
        for user in node.users:
            if reads_values(user) and user not in pending:
                heapq.heappush(pending, user)
    second = next((node for node in passed if _starts_another(node, step, formulas)), None)

    def preference(end: fx.Node) -> tuple[bool, bool, int]:
        # A later factor for each channel would keep the next layer from running in integers.
        adds_axis = formulas.of(end).axis != formulas.of(step).axis
        return second is not None and _belongs_to(end, second, step), adds_axis, -passed.index(end)

    ends = [n for n in ends if dtype_of(n) == torch.float32 and formulas.of(n).term.is_discrete]
    ends = [n for n in ends if formulas.of(n).term.has(*TO_WHOLE) or not _is_mask(n, formulas)]
    return sorted(ends, key=preference)


def _is_mask(node: fx.Node, formulas: Formulas) -> bool:
    """Whether a sign or a comparison only acts on other values, as in `x * (x > 0)`."""

    def masks(user: fx.Node) -> bool:
        term, operator = formulas.of(user).term, operator_of(user)
        if term.is_discrete or has_trait(user, Trait.REARRANGES):
            return term.has(*TO_WHOLE) or _is_mask(user, formulas)
        return operator is torch.ops.aten.mul

    return all(map(masks, filter(reads_values, node.users)))


def depends_only_on(term: Term, part: Term) -> bool:
    return X not in term.replace({part: LEVEL}).idealized().parts


def owner(step: fx.Node, result: fx.Node, formulas: Formulas) -> str:
    """The module around `step`. One that only rounds is a helper of the one that scales."""
    nodes = [*formulas.before(result)[1:], result]
    scaling = [module_of(node) for node in nodes if formulas.of(node).term.op in ("Mul", "Div")]
    path = module_of(step)
    while path and scaling and not any(path in _ancestry(module) for module in scaling):
        path = path.rpartition(".")[0]
    return path or module_of(step)


def _starts_another(node: fx.Node, step: fx.Node, formulas: Formulas) -> bool:
    term = formulas.of(node).term
    return term.op in TO_WHOLE and term.args[0].is_discrete and module_of(node) != module_of(step)


def _belongs_to(node: fx.Node, second: fx.Node, first: fx.Node) -> bool:
    """Whether `node` is the second quantizer's, going by the modules that they lie in."""
    if not node < second:
        return True
    here, ours, theirs = (_ancestry(module_of(n)) for n in (node, first, second))
    # The second may stand inline, in a module that holds the first.
    return bool(here & theirs - ours) or (theirs < ours and not here & ours - theirs)


def _ancestry(path: str) -> set[str]:
    return set(accumulate(path.split("."), "{}.{}".format)) - {""}
