"""onnxruntime's CPU provider, whose integer kernels take an int32 bias."""

from collections.abc import Iterator

import onnx_ir as ir

from qonnx_core.graph.layers import match_layer
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_layers import write_integer_layer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.weight_store import WeightStore
from qonnx_core.scheme.saturation import Hazard
from qonnx_core.targets.saturation import hazards_of, saturation_warnings
from qonnx_core.targets.target import Target


class _OnnxRuntime(Target):
    takes_two_bytes = True
    rounds_as_it_runs = True
    multiplies_in_blocks = True
    unpacks_at_load = True
    dequantizes_any_weight = True
    is_checked_on_its_own_kernels = True

    def write_layer(self, layer: FoldedLayer, weight: IntegerWeight, store: WeightStore) -> bool:
        return write_integer_layer(layer, weight, store)


class AnyCpu(_OnnxRuntime):
    name = "onnxruntime"

    def needs_reduced_range(self, is_precise: bool = False) -> bool:
        # A precise layer gets uint8 weights instead.
        return not is_precise

    def needs_unsigned(self, name: str, weight: IntegerWeight, max_input_code: int) -> bool:
        return weight.saturates(max_input_code) or weight.overflows_on_arm()

    def saturation_warnings(self, graph: ir.Graph) -> tuple[str, ...]:
        return saturation_warnings(graph)


class Vnni(_OnnxRuntime):
    """x86 CPUs that add their products in int32."""

    name = "vnni"
    assumes_exact_sums = True


class Arm(Vnni):
    name = "arm"
    remedy = "weights within -127 to 127"

    def needs_unsigned(self, name: str, weight: IntegerWeight, max_input_code: int) -> bool:
        return weight.overflows_on_arm()

    def saturation_warnings(self, graph: ir.Graph) -> tuple[str, ...]:
        return saturation_warnings(graph, Hazard.ARM)

    def broken_rules(self, node: ir.Node) -> Iterator[str]:
        if (layer := match_layer(node)) is not None and hazards_of(layer, Hazard.ARM):
            yield "two int8 weights of -128 in one channel can overflow 16 bits"
