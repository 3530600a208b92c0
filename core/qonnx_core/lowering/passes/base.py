"""What the lowering passes share."""

import abc

import onnx_ir as ir

from qonnx_core.lowering.placeholders import ActivationPlaceholder, Placeholder, placeholders


class LoweringPass(ir.passes.InPlacePass):
    """`requires` says what must have run before, and `ensures` what later passes can count on."""

    @abc.abstractmethod
    def apply(self, graph: ir.Graph) -> None: ...

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.apply(model.graph)
        return ir.passes.PassResult(model, modified=True)

    def require_lowered(self, model: ir.Model, *kinds: type[Placeholder]) -> None:
        for kind in kinds:
            for _, placeholder in placeholders(model.graph, kind):
                raise ValueError(f"the placeholder {placeholder.name} has not been lowered")

    def require_level_forms(self, model: ir.Model, chosen: bool = True) -> None:
        for _, placeholder in placeholders(model.graph, ActivationPlaceholder):
            if (placeholder.level_form is not None) != chosen:
                when = "before" if chosen else "after"
                raise ValueError(f"ChooseLevelForms has to run {when} this pass")
