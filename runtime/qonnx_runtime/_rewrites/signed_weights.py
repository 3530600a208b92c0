"""Turn uint8 weights back into int8, whose kernels are faster, on a CPU that does not saturate."""

import functools

import numpy as np
import onnx.parser
import onnx_ir as ir

from qonnx_runtime._graph import Builder, constant, first_input, operand
from qonnx_runtime._ort import run_once

# The places of the weight and of its zero point.
_WEIGHT_INPUTS = {
    ("", "QLinearConv"): (3, 5),
    ("com.microsoft", "QLinearConv"): (3, 5),
    ("", "QLinearMatMul"): (3, 5),
    ("com.microsoft", "QGemm"): (3, 5),
    ("", "MatMulInteger"): (1, 3),
    ("com.microsoft", "MatMulIntegerToFloat"): (1, 5),
}

_PROBE = """<ir_version: 10, opset_import: ["" : 21]>
probe (uint8[4, 64] x, int8[64, 16] w) => (int32[4, 16] y) { y = MatMulInteger (x, w) }"""


@functools.cache
def cpu_saturates() -> bool:
    """Asks onnxruntime's own kernel, since it decides which instructions to use."""
    feeds = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)}
    sums = run_once(ir.from_proto(onnx.parser.parse_model(_PROBE)), feeds, intra_op_num_threads=1)
    return bool((sums["y"] != 255 * 127 * 64).any())


def sign_weights(graph: ir.Graph) -> int:
    """Return the number of layers that were changed."""
    signed: dict[ir.Value | None, ir.Value] = {}
    count = 0
    for node in list(graph.all_nodes()):
        places = _WEIGHT_INPUTS.get((node.domain, node.op_type), ())
        arrays = [constant(operand(node, place)) for place in places]
        if not places or any(array is None or array.dtype != np.uint8 for array in arrays):
            continue
        # With a zero point other than 0, int8 gets the same kernel.
        if (arrays[1] != 128).any() or first_input(node).dtype == ir.DataType.INT8:  # type: ignore[union-attr]
            continue
        if cpu_saturates():
            return 0
        builder = Builder(graph[0], str(node.name or node.outputs[0].name))
        for place, array in zip(places, arrays, strict=True):
            assert array is not None
            if (value := node.inputs[place]) not in signed:
                signed[value] = builder.constant("signed", (array ^ np.uint8(128)).view(np.int8))
            node.replace_input_with(place, signed[value])
        count += 1
    return count
