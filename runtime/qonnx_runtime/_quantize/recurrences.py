"""Write an LSTM as onnxruntime's own operator, which rounds its inputs as it runs.

Standard ONNX has no form in which an LSTM runs in integers at a useful speed.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant
from qonnx_core.graph.traits import MICROSOFT
from qonnx_core.placement.grids import weight_grid

_INPUTS = 8


def write_integer_lstm(node: ir.Node, saturating_code: int | None) -> None:
    builder, grids = Builder(node, str(node.name)), []
    for place, role in ((1, "weight"), (2, "recurrence")):
        weight = np.asarray(constant(node.inputs[place]))
        rows = weight.reshape(-1, weight.shape[2])
        grid = weight_grid(rows, 8, saturating_code)
        codes = (
            (grid.codes(rows).astype(np.int32) + grid.qmin).astype(np.int8).reshape(weight.shape)
        )
        node.replace_input_with(place, builder.constant(role, codes.transpose(0, 2, 1)))
        scale = grid.scale.reshape(weight.shape[:2])
        grids.append(builder.constant(f"{role}.scale", scale))
        grids.append(builder.constant(f"{role}.zero_point", np.zeros(scale.shape, np.int8)))
    node.resize_inputs(_INPUTS + len(grids))
    for place, value in enumerate(grids, _INPUTS):
        node.replace_input_with(place, value)
    node.domain, node.op_type = MICROSOFT, "DynamicQuantizeLSTM"
    node.attributes.pop("layout", None)
