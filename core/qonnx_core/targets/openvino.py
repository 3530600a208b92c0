"""OpenVINO's CPU plugin."""

from collections.abc import Iterator

import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.saturation import Hazard
from qonnx_core.targets import openvino_forms, openvino_runtime
from qonnx_core.targets.runtime import Runtime
from qonnx_core.targets.saturation import saturation_warnings
from qonnx_core.targets.standard_qdq import StandardQdq


class OpenVinoVnni(StandardQdq):
    name = "openvino-vnni"

    def require_grid(self, name: str, grid: Grid) -> None:
        if grid.zero_codes is None:
            raise QonnxError(
                f"{self.name} would shift the levels of {name} until zero is one of them, and give "
                "other results. Make its lower bound 0, or a whole number of steps from 0."
            )

    def dequantizes_blocks(self, bits: int, has_short_block: bool) -> bool:
        return not has_short_block

    def finish(self, model: ir.Model) -> None:
        for node in list(model.graph.all_nodes()):
            if node.graph is not None:
                openvino_forms.adapt(node)

    def installed_runtime(self) -> Runtime | None:
        return openvino_runtime.installed()

    def broken_rules(self, node: ir.Node) -> Iterator[str]:
        return openvino_forms.refused_forms(node)

    def violations_in_file(self, model: ir.Model) -> list[tuple[str, str]]:
        calls = [
            (node.name or node.op_type, f"it calls the function {node.op_type}, not inlined")
            for node in model.graph.all_nodes()
            if node.op_identifier() in model.functions
        ]
        return calls + super().violations_in_file(model)


class OpenVino(OpenVinoVnni):
    """On any x86 CPU."""

    name = "openvino"

    def needs_reduced_range(self, is_precise: bool = False) -> bool:
        return True

    def needs_unsigned(self, name: str, weight: IntegerWeight, max_input_code: int) -> bool:
        if weight.saturates(max_input_code):
            raise QonnxError(
                f"With the weight {name}, {self.name} can saturate on x86 without VNNI. Use "
                f'quantize(..., target="{self.name}"), and if that layer is weight-only, give it '
                "weight_bits=7. Your own quantizers need 7 bits on one side. Or export for "
                f'"{OpenVinoVnni.name}" if every CPU has VNNI.'
            )
        return False

    def saturation_warnings(self, graph: ir.Graph) -> tuple[str, ...]:
        return saturation_warnings(graph, Hazard.X86)
