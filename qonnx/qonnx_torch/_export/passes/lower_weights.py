"""Store as integers the quantized constants that no layer has taken."""

import onnx_ir as ir

from qonnx_runtime._graph import replace
from qonnx_torch._capture.quantizers import WeightQuantizer
from qonnx_torch._export.integer_weight import IntegerWeight
from qonnx_torch._export.marks import marks
from qonnx_torch._export.weight_store import Form, WeightStore


def lower_weights(graph: ir.Graph, store: WeightStore) -> None:
    for node, quantizer in marks(graph, WeightQuantizer):
        # In the model's own form, since these may go straight into another quantizer.
        weight = IntegerWeight.with_offset(
            quantizer.grid, quantizer.codes, quantizer.grid.axis or 0
        )
        replace(node.outputs[0], store.add(node, quantizer, weight, Form.ARITHMETIC))
