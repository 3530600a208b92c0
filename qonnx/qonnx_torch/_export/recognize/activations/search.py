"""Go through the rounding steps of a graph, and recognize the quantizer of each or say why not."""

import torch
from torch import fx

from qonnx_core.graph.traits import Trait
from qonnx_core.scheme.arithmetic import Arithmetic
from qonnx_core.scheme.grid import Rounding
from qonnx_core.scheme.term import Term
from qonnx_torch._export.capture.program import Capture, line_of, module_of
from qonnx_torch._export.capture.rounding import is_comparison, is_rounding, operator_of
from qonnx_torch._export.recognize.activations import nonuniform
from qonnx_torch._export.recognize.activations.regions import depends_only_on, owner, possible_ends
from qonnx_torch._export.recognize.findings import Findings, KeptInFloat, RecognizedQuantizer
from qonnx_torch._export.recognize.fitting.analysis import analyse
from qonnx_torch._export.recognize.fitting.levels import UNEVEN
from qonnx_torch._export.recognize.fitting.step_function import NoGrid, Unbounded
from qonnx_torch._export.recognize.symbolic.dataflow import has_trait
from qonnx_torch._export.recognize.symbolic.formulas import Formulas

_KEEP_WHOLE = (torch.ops.aten.clamp, torch.ops.aten.clip)
_NO_FORMULA = (
    "it is not float32 arithmetic from one tensor to one float tensor, with constants for the "
    "tensor or along one axis. Write it as `clamp(round(x / scale), low, high) * scale`."
)
_OTHER_BITS = (
    "no scale gives its levels to the last bit, and those bits count here. Clamp the rounded "
    "integers, and scale them afterwards."
)


class QuantizerSearch:
    def __init__(
        self,
        capture: Capture,
        formulas: Formulas,
        findings: Findings,
        data: set[fx.Node],
        bits_count: set[fx.Node],
    ) -> None:
        """`data` are the nodes that depend on the inputs' values.

        For those in `bits_count`, the file must give PyTorch's result to the last bit.
        """
        self._capture, self._formulas, self._findings = capture, formulas, findings
        self._data, self._bits_count = data, bits_count
        self._barriers = {hard.source for hard in findings.hard_activations.values()}
        self._settled: set[fx.Node] = set()

    def visit(self, node: fx.Node) -> None:
        if nonuniform.is_codebook(node, self._data):
            self._keep(node, "it looks its levels up in a table. Use a uniform quantizer.")
        elif is_rounding(node) and node not in self._settled:
            try:
                self._recognize(node)
            except NoGrid as refusal:
                if not self._only_casts(node):
                    self._keep(node, str(refusal))

    def _only_casts(self, step: fx.Node) -> bool:
        """Whether it casts a value to an integer type that an earlier step has made whole."""
        if operator_of(step) is not torch.ops.aten._to_copy:
            return False
        node = step.all_input_nodes[0]
        while operator_of(node) in _KEEP_WHOLE or has_trait(node, Trait.REARRANGES):
            node = node.all_input_nodes[0]
        return operator_of(node) is torch.ops.aten.round

    def _recognize(self, step: fx.Node) -> None:
        formulas = self._formulas
        has_formula = formulas.of(step).source is not step
        ends = possible_ends(step, formulas, self._barriers) if has_formula else []
        if not ends and is_comparison(step):
            return
        try:
            self._take_first(step, ends)
        except NoGrid:
            if ends:
                self._settled.update(formulas.before(max(ends)), [max(ends)])
                formulas.cut(max(ends))
            raise

    def _take_first(self, step: fx.Node, ends: list[fx.Node]) -> None:
        formulas = self._formulas
        if nonuniform.follows_the_input(step, self._data):
            raise NoGrid(nonuniform.FOLLOWS_THE_INPUT)
        if not is_comparison(step) and nonuniform.is_companded(step):
            raise NoGrid(UNEVEN)
        refusals: dict[fx.Node, NoGrid] = {}
        for end in ends:
            # One branch of an uneven quantizer is no quantizer of its own.
            terms = [formulas.of(later).term for later in refusals if end < later]
            if not all(depends_only_on(term, formulas.of(end).term) for term in terms):
                continue
            try:
                source, term, arithmetic = analyse(end, formulas)
                if arithmetic.tail is None and end in self._bits_count:
                    raise NoGrid(_OTHER_BITS)
            except NoGrid as refusal:
                refusals[end] = refusal
                continue
            name = self._capture.names.unique(owner(step, end, formulas) or "quantizer")
            self._findings.quantizers[end] = RecognizedQuantizer(
                name,
                line_of(step),
                arithmetic.grid,
                _is_pact(term, arithmetic),
                source,
                term,
                arithmetic,
            )
            self._settled.update(formulas.before(end), [end])
            formulas.cut(end)
            return
        first = next(iter(refusals.values()), NoGrid(_NO_FORMULA))
        if isinstance(first, Unbounded) and nonuniform.statistics_before(step, self._data):
            raise NoGrid(nonuniform.FOLLOWS_THE_INPUT)
        raise first

    def _keep(self, node: fx.Node, reason: str) -> None:
        name = self._capture.names.unique(module_of(node) or "quantizer")
        self._findings.kept.append(KeptInFloat(name, line_of(node), reason))


def _is_pact(term: Term, arithmetic: Arithmetic) -> bool:
    """PACT rounds down or half up, or else clips its input from above before it scales it."""
    if arithmetic.entry.rounding is not Rounding.HALF_EVEN:
        return True
    clips = (
        not part.args[0].has("Mul", "Div")
        for part in term.parts
        if part.op in ("Min", "Where", "Ideally") and not part.is_discrete
    )
    return arithmetic.is_even and arithmetic.grid.max_code > 1 and any(clips)
