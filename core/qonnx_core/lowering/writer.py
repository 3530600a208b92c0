"""What lowering leaves to the target. Each default suits a runtime that takes any standard ONNX."""

from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from qonnx_core.graph.edits import Builder
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.placeholders import ActivationPlaceholder
from qonnx_core.scheme.decoding import Decoding
from qonnx_core.scheme.grid import Grid

if TYPE_CHECKING:
    from qonnx_core.lowering.weight_store import WeightStore


class WrittenQuantizer(NamedTuple):
    # A value of the graph, or a function call that has the codes inside.
    codes: ir.Value | ir.Node
    levels: ir.Value
    # The file's codes are the grid's plus this.
    shift: int = 0


class Writer:
    name: str
    default_opset = 21
    # Whether a weight may reach its layer through Cast, Mul or Transpose, and not a DQ.
    folds_weights = True
    # Whether the runtime makes any Q after a layer that layer's last step by itself.
    fuses_standard_qdq = False
    reads_functions = True
    reads_packed_weights = True
    # Whether packed weights are known to run as fast as others, and so are the default.
    unpacks_at_load = False
    # Whether a weight's DQ may have blocks, 4 bits or FP8. Otherwise it is Cast and Mul.
    dequantizes_any_weight = False
    # Whether MatMulNBits runs in integers, on inputs that it rounds in blocks.
    multiplies_in_blocks = False

    def prepare(self, graph: ir.Graph, store: "WeightStore", exact: bool) -> None:
        """Edit or write the placeholders, before any pass shapes them for integer kernels."""

    def write_layer(self, layer: FoldedLayer, weight: IntegerWeight, store: "WeightStore") -> bool:
        """Write the layer for an integer kernel, or return False to leave it in float."""
        return False

    def write_quantizer(
        self,
        builder: Builder,
        x: ir.Value,
        placeholder: ActivationPlaceholder,
        entry: Grid,
        exit: Grid,
    ) -> WrittenQuantizer | None:
        """From `x` to codes on `entry`, and on to levels on `exit`. None for the usual form."""
        return None

    def require_grid(self, name: str, grid: Grid) -> None:
        """Refuse a quantizer that the runtime would change."""

    def needs_unsigned(self, name: str, weight: IntegerWeight, max_input_code: int) -> bool:
        """Whether the weight has to be stored as uint8, since int8 could saturate."""
        return False

    def decodes(self, weight: Decoding) -> bool:
        """Whether the file may hold this stored form. Otherwise it holds floats."""
        return True

    def dequantizes_blocks(self, bits: int, has_short_block: bool) -> bool:
        """Whether a DQ in blocks may have such codes. Otherwise it is Cast, Sub and Mul."""
        return True

    def finish(self, model: ir.Model) -> None:
        """Rewrite what the runtime would refuse or get wrong in the lowered graph."""
