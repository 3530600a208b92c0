"""Lower a calibrated plan to a file, and check that file before anyone sees it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import PassError, common

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.external_data import LARGE, weight_bytes
from qonnx_core.graph.edits import nodes_within
from qonnx_core.lowering.pipeline import LoweringOptions, lower
from qonnx_core.parity.report import ParityReport, Verdict
from qonnx_core.placement.planner import Placement
from qonnx_core.targets.qonnx_reading import as_standard
from qonnx_core.targets.target import Target
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._quantize.insertion import insert_quantizers
from qonnx_runtime._quantize.opsets import without_unknown_operators
from qonnx_runtime._quantize.pinning import pin
from qonnx_runtime._quantize.reading import FloatGraph
from qonnx_runtime._quantize.simulation import Simulation
from qonnx_runtime._stock import open_session, run_exposing
from qonnx_runtime.internal import export_judge


def _no_function(name: str) -> onnx.FunctionProto:
    raise LookupError(f"A file's quantizers are all Q and DQ, and never {name}.")


def _pin_unsteady(simulated: ir.Model, lowered: ir.Model, feeds: Feeds) -> Feeds:
    """Feed both models the same results where the last bit of an input can change those much.

    That is so where a node rounds inside, and for the phase of a spectrum's faintest bins.
    """
    names = {
        node.name
        for node in lowered.graph
        if node.op_type in ("DynamicQuantizeLSTM", "STFT", "DFT")
        or any(inner.op_type.endswith(("Integer", "NBits")) for inner in nodes_within(node))
    }

    def results(model: ir.Model) -> list[ir.Value]:
        nodes = sorted((n for n in model.graph if n.name in names), key=lambda node: str(node.name))
        return [y for node in nodes for y in node.outputs if y.uses() or y.is_graph_output()]

    if not (own := results(simulated)):
        return {}
    arrays, given = run_exposing(simulated, feeds, own), {}
    for pair in zip(own, results(lowered), strict=True):
        if isinstance(array := arrays[pair[0]], np.ndarray):
            given[f"{pair[0].name}.pinned"] = array
            for value in pair:
                value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
                pin(value)
    return given


def _invalidity(model: ir.Model) -> str:
    with without_unknown_operators(model := model.clone()):
        try:
            common.CheckerPass()(model)
        except (onnx.checker.ValidationError, PassError) as error:
            return brief(error)
    return ""


@dataclass
class QuantizedFile:
    source: FloatGraph
    placement: Placement

    @property
    def target(self) -> Target:
        return self.placement.options.target

    def _with_placeholders(self) -> ir.Model:
        insert_quantizers(model := self.source.model.clone(), self.source, self.placement)
        return model

    @cached_property
    def model(self) -> ir.Model:
        """Ask once the plan is final."""
        model = self._with_placeholders()
        inputs, outputs = (
            [str(v.name) for v in side] for side in (model.graph.inputs, model.graph.outputs)
        )
        options = LoweringOptions(writer=self.target, opset=model.opset_imports[""])
        return lower(model, inputs, outputs, options, _no_function).model

    @cached_property
    def released(self) -> ir.Model:
        """As it is saved: with its own noise and lengths."""
        model = self.source.pins.release(self.model)
        if self.target.rounds_as_it_runs and not self.placement.plan.activations:
            # Shapes would only make onnxruntime fuse a sum and its LayerNorm, into a slower kernel.
            for node in (model := model.clone()).graph:
                for y in (y for y in node.outputs if not node.domain and not y.is_graph_output()):
                    y.type = y.shape = None
        return model

    def check(self, feeds: Feeds | None) -> ParityReport:
        """Layer by layer, against the same quantizers computed in float, if there are inputs."""
        if (fault := _invalidity(self.released)) and not _invalidity(self.source.model):
            raise QonnxError(
                f"The result is not valid ONNX, so nothing was saved ({fault}). Please report this "
                "fault of ours."
            )
        self.target.require_rules(self.released)
        if feeds is None:
            open_session(as_standard(self.released))
            return ParityReport(
                (), ((Verdict.INCONCLUSIVE, "there were no inputs to check it on"),)
            )
        simulation, model = Simulation(self._with_placeholders()), self.model.clone()
        record = simulation.record(feeds | _pin_unsteady(simulation.model, model, feeds))
        is_large = weight_bytes(model) > LARGE
        if not (report := export_judge(model, self.target, is_large)(record)).ok:
            headline = report.headline().replace("PyTorch", "the simulation")
            raise QonnxError(
                f"The result does not compute what was calibrated, so nothing was saved (parity: "
                f'{headline}). Give that node the rule "float".'
            )
        return report
