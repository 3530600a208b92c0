"""Store weights as int8, which is faster, or as uint8, which never saturates."""

import functools

import numpy as np
import onnx.parser
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, operand
from qonnx_core.graph.layers import WEIGHT_PLACES, find_layers
from qonnx_runtime._stock import run_once

_PROBE = """<ir_version: 10, opset_import: ["" : 21]>
probe (uint8[4, 64] x, int8[64, 16] w) => (int32[4, 16] y) { y = MatMulInteger (x, w) }"""


@functools.cache
def cpu_saturates() -> bool:
    """Asks onnxruntime's own kernel, since it decides which instructions to use."""
    feeds = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)}
    sums = run_once(ir.from_proto(onnx.parser.parse_model(_PROBE)), feeds, intra_op_num_threads=1)
    return bool((sums["y"] != 255 * 127 * 64).any())


def sign_weights(graph: ir.Graph) -> int:
    """For a CPU that does not saturate. Return the number of layers that were changed."""
    nodes = []
    for node in graph.all_nodes():
        if node.op_type not in WEIGHT_PLACES or first_input(node).dtype == ir.DataType.INT8:
            continue
        weight, zero = (constant(operand(node, place)) for place in WEIGHT_PLACES[node.op_type])
        # With a zero point other than 0, int8 gets the same kernel.
        if (
            weight is not None
            and weight.dtype == np.uint8
            and zero is not None
            and (zero == 128).all()
        ):
            nodes.append(node)
    _flip_signs(graph, nodes)
    return len(nodes)


def unsign_risky_weights(graph: ir.Graph) -> list[str]:
    """Make safe each layer that could saturate on x86 without VNNI, and return their names."""
    layers = [
        layer
        for layer in find_layers(graph)
        if layer.node.op_type in WEIGHT_PLACES and first_input(layer.node).dtype != ir.DataType.INT8
        if layer.could_saturate()
        if (zero := operand(layer.node, WEIGHT_PLACES[layer.node.op_type][1])) is None
        or constant(zero) is not None
    ]
    _flip_signs(graph, [layer.node for layer in layers])
    return [layer.name for layer in layers]


def _flip_signs(graph: ir.Graph, nodes: list[ir.Node]) -> None:
    flipped: dict[ir.Value | None, ir.Value] = {}
    for node in nodes:
        builder = Builder(graph[0], str(node.name or node.outputs[0].name))
        places = WEIGHT_PLACES[node.op_type]
        node.resize_inputs(max(len(node.inputs), places[1] + 1))
        for place in places:
            if (value := node.inputs[place]) not in flipped:
                array = np.zeros((), np.int8) if value is None else constant(value)
                assert array is not None
                other = np.uint8 if array.dtype == np.int8 else np.int8
                flipped[value] = builder.constant(
                    "flipped", (array.view(np.uint8) ^ np.uint8(128)).view(other)
                )
            node.replace_input_with(place, flipped[value])
