"""Lower a calibrated plan to a file, and check that file before anyone sees it."""

from dataclasses import dataclass
from functools import cached_property

import onnx
import onnx_ir as ir
from onnx_ir.passes import PassError, common

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.external_data import LARGE, weight_bytes
from qonnx_core.lowering.pipeline import LoweringOptions, lower
from qonnx_core.parity.report import ParityReport
from qonnx_core.placement.planner import Placement
from qonnx_core.targets.target import Target
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._quantize.insertion import insert_quantizers
from qonnx_runtime._quantize.reading import FloatGraph
from qonnx_runtime._quantize.simulation import Simulation
from qonnx_runtime.internal import export_judge


def _no_function(name: str) -> onnx.FunctionProto:
    raise LookupError(f"A file's quantizers are all Q and DQ, and never {name}.")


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

    def check(self, feeds: Feeds) -> ParityReport:
        """Layer by layer, against the same quantizers computed in float."""
        try:
            common.CheckerPass()(self.model.clone())
        except (onnx.checker.ValidationError, PassError) as error:
            raise QonnxError(
                f"The result is not valid ONNX, so nothing was saved ({brief(error)}). If the "
                "float file passes onnx.checker, please report this fault of ours."
            ) from error
        self.target.require_rules(self.model)
        record = Simulation(self._with_placeholders()).record(feeds)
        is_large = weight_bytes(self.model) > LARGE
        if not (report := export_judge(self.model, self.target, is_large)(record)).ok:
            raise QonnxError(
                f"The result does not compute what was calibrated, so nothing was saved (parity: "
                f'{report.headline()}). Give that node the rule "float".'
            )
        return report
