"""Store weights as int8, which is faster, or as uint8, whose sums never overflow 16 bits."""

import functools

import numpy as np
import onnx.parser
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, operand
from qonnx_core.graph.layers import WEIGHT_PLACES, Layer, find_layers
from qonnx_core.scheme.saturation import Hazard
from qonnx_runtime._stock import run_once

# The worst case of each hazard. The weights are constants, since packed ones get other kernels.
_PROBE = f"""<ir_version: 10, opset_import: ["" : 21]>
probe (uint8[4, 16] high, uint8[4, 16] low, uint8[1, 16, 3, 3] image)
=> (int32[4, 16] X86, int32[4, 16] ARM_DENSE, uint8[1, 16, 1, 1] ARM_DEPTHWISE) <
    int8[16, 16] largest = {{{",".join(["127"] * 256)}}},
    int8[16, 16] lowest = {{{",".join(["-128"] * 256)}}},
    int8[16, 1, 3, 3] window = {{{",".join(["-128"] * 144)}}},
    float one = {{1}}, float step = {{1152}}, uint8 ten = {{10}}, int8 zero = {{0}}
> {{
    X86 = MatMulInteger (high, largest)
    ARM_DENSE = MatMulInteger (low, lowest, ten)
    ARM_DEPTHWISE = QLinearConv <group = 16> (image, one, ten, window, one, zero, step, ten)
}}"""
_RIGHT = {"X86": 16 * 255 * 127, "ARM_DENSE": 16 * 10 * 128, "ARM_DEPTHWISE": 20}
# The places of the zero points of the input, and of the result if that can be codes.
_ZERO_POINTS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (2, 7)),
    "QGemm": (2, 8),
    "MatMulInteger": (2, None),
    "MatMulIntegerToFloat": (4, None),
}


@functools.cache
def cpu_hazards() -> Hazard:
    """Asks onnxruntime's own kernels, since it decides which instructions to use."""
    feeds = {
        "high": np.full((4, 16), 255, np.uint8),
        "low": np.zeros((4, 16), np.uint8),
        "image": np.zeros((1, 16, 3, 3), np.uint8),
    }
    sums = run_once(ir.from_proto(onnx.parser.parse_model(_PROBE)), feeds, intra_op_num_threads=1)
    return Hazard(sum(Hazard[n].value for n, y in sums.items() if (y != _RIGHT[n]).any()))


def sign_weights(graph: ir.Graph, hazards: Hazard) -> int:
    """Wherever none of `hazards` forbids it. Return the number of layers that were changed."""
    nodes = []
    for layer in _integer_layers(graph):
        node = layer.node
        weight, zero = (constant(operand(node, place)) for place in WEIGHT_PLACES[node.op_type])
        if weight is None or weight.dtype != np.uint8 or _has_signed_input(node):
            continue
        # With a zero point other than 0, int8 gets the same kernel.
        if zero is not None and (zero == 128).all() and not layer.hazards(hazards, if_signed=True):
            nodes.append(node)
    _flip_weights(graph, nodes)
    return len(nodes)


def unsign_risky_weights(graph: ir.Graph, hazards: Hazard) -> list[str]:
    """Make safe each layer that is open to one of `hazards`, and return their names."""
    layers = [
        layer
        for layer in _integer_layers(graph)
        # x86 has no kernel of 16-bit sums for int8 inputs.
        if layer.hazards(hazards & ~Hazard.X86 if _has_signed_input(layer.node) else hazards)
    ]
    for layer in layers:
        if _has_signed_input(layer.node):
            _unsign_activations(layer.node)
    _flip_weights(graph, [layer.node for layer in layers])
    return [layer.name for layer in layers]


def _integer_layers(graph: ir.Graph) -> list[Layer]:
    return [layer for layer in find_layers(graph) if layer.node.op_type in WEIGHT_PLACES]


def _has_signed_input(node: ir.Node) -> bool:
    zero = operand(node, _ZERO_POINTS[node.op_type][0]) if node.op_type in _ZERO_POINTS else None
    return (first_input(node).dtype or (zero and zero.dtype)) == ir.DataType.INT8


def _flip_weights(graph: ir.Graph, nodes: list[ir.Node]) -> None:
    flipped: dict[ir.Value | None, ir.Value] = {}
    for node in nodes:
        places, name = WEIGHT_PLACES[node.op_type], str(node.name or node.outputs[0].name)
        node.resize_inputs(max(len(node.inputs), places[1] + 1))
        for place in places:
            if (value := node.inputs[place]) is not None and constant(value) is None:
                node.replace_input_with(place, _unsigned(Builder(node, f"{name}.{place}"), value))
                continue
            if value not in flipped:
                flipped[value] = _flipped(Builder(graph[0], name), constant(value))
            node.replace_input_with(place, flipped[value])


def _unsign_activations(node: ir.Node) -> None:
    """onnxruntime pairs uint8 weights with uint8 activations alone."""
    name, (x_zero, y_zero) = str(node.name or node.outputs[0].name), _ZERO_POINTS[node.op_type]
    node.resize_inputs(max(len(node.inputs), x_zero + 1))
    gives_codes = y_zero is not None and operand(node, y_zero) is not None
    for place in (0, x_zero, *[y_zero or 0] * gives_codes):
        builder, value = Builder(node, f"{name}.{place}"), node.inputs[place]
        is_computed = value is not None and constant(value) is None
        new = _unsigned(builder, value) if is_computed else _flipped(builder, constant(value))
        node.replace_input_with(place, new)
    if gives_codes:
        node.append(
            cast := ir.node("Cast", [None], {"to": ir.DataType.INT8}, name=f"{name}.signed")
        )
        own, result = node.outputs[0], cast.outputs[0]
        result.name, result.type, result.shape = (
            own.name,
            ir.TensorType(ir.DataType.INT8),
            own.shape,
        )
        own.name, own.type = f"{name}.unsigned", ir.TensorType(ir.DataType.UINT8)
        own.replace_all_uses_with(result, replace_graph_outputs=True)
        cast.replace_input_with(0, _shifted(Builder(cast, f"{name}.result"), own, -128))


def _flipped(builder: Builder, array: np.ndarray | None) -> ir.Value:
    """From int8 to uint8 or back, 128 apart. A zero point that is left out is an int8 0."""
    array = np.zeros((), np.int8) if array is None else array
    other = np.uint8 if array.dtype == np.int8 else np.int8
    return builder.constant("flipped", (array.view(np.uint8) ^ np.uint8(128)).view(other))


def _unsigned(builder: Builder, codes: ir.Value | None) -> ir.Value:
    result = builder.node("uint8", "Cast", [_shifted(builder, codes, 128)], to=ir.DataType.UINT8)
    result.type = ir.TensorType(ir.DataType.UINT8)
    return result


def _shifted(builder: Builder, codes: ir.Value | None, shift: int) -> ir.Value:
    """In int32, which every opset can add."""
    wide = builder.node("int32", "Cast", [codes], to=ir.DataType.INT32)
    return builder.node("Add", "Add", [wide, builder.constant("shift", np.int32(shift))])
