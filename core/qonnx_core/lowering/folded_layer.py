"""A layer with a constant weight, and the BatchNorm after it folded into a gain and a bias."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, is_op, only_consumer, operand
from qonnx_core.graph.layers import FLOAT_LAYERS, has_sub_pixel_form, match_layer
from qonnx_core.lowering.placeholders import get_placeholder
from qonnx_core.scheme.quantizers import WeightQuantizer

# Under this key, a depthwise layer has what each channel of its input still is to be multiplied by.
INPUT_SCALES = "qonnx_input_scales"


@dataclass
class FoldedLayer:
    """`result = gain * node(x, weight) + bias`, with a gain and a bias for each output channel."""

    node: ir.Node
    result: ir.Value
    # One of these two is set. Their output channels lie along `axis`.
    quantized_weight: WeightQuantizer | None
    float_weight: np.ndarray | None
    axis: int
    # Whether the node reads the weight through a Transpose.
    transposed: bool
    bias: np.ndarray
    # Set if a BatchNorm follows.
    gain: np.ndarray | None = None

    @property
    def is_depthwise(self) -> bool:
        assert self.quantized_weight is not None
        outputs, inputs, *_ = self.quantized_weight.codes.shape
        return inputs == 1 and self.node.attributes.get_int("group", 1) == outputs > 1


def results_of_layers(graph: ir.Graph) -> set[ir.Value | None]:
    """The values whose last bits depend on the order of a layer's sums."""
    results: set[ir.Value | None] = set()
    for node in graph:
        passes_on = is_op(node, "BatchNormalization", "Add") and results.intersection(node.inputs)
        if passes_on or is_op(node, *FLOAT_LAYERS):
            results.update(node.outputs)
    return results


def fold_layer(node: ir.Node) -> FoldedLayer | None:
    is_convolution = is_op(node, "Conv") or has_sub_pixel_form(node)
    if not (is_convolution or is_op(node, "Gemm", "MatMul")) or not (match := match_layer(node)):
        return None
    if node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    attributes = node.attributes
    scaled = (attributes.get_float("alpha", 1.0), attributes.get_float("beta", 1.0)) != (1, 1)
    if scaled or attributes.get_int("transA"):
        return None
    transpose, axis = match.transpose, match.channel_axis
    if transpose is not None and list(transpose.attributes.get_ints("perm", (1, 0))) != [1, 0]:
        return None
    weight = node.inputs[1] if transpose is None else first_input(transpose)
    assert weight is not None
    quantized, floats = get_placeholder(weight.producer(), WeightQuantizer), constant(weight)
    array = floats if quantized is None else quantized.codes
    if array is None or (not is_convolution and array.ndim != 2):
        return None
    if quantized is not None and quantized.grid.axis not in (None, axis):
        return None
    if quantized is not None and (quantized.is_half or quantized.grid.block):
        return None

    channels = array.shape[axis]
    bias = np.zeros(channels) if operand(node, 2) is None else constant(node.inputs[2])
    if bias is None or bias.shape not in ((channels,), (1, channels), (1,), ()):
        return None
    bias = np.broadcast_to(bias.ravel(), channels).astype(np.float64)
    layer = FoldedLayer(node, node.outputs[0], quantized, floats, axis, transpose is not None, bias)
    if is_convolution or (node.op_type == "Gemm" and axis == 0):
        _take_batch_norm(layer, array.ndim)
    return layer


def _take_batch_norm(layer: FoldedLayer, rank: int) -> None:
    """Also any steps before it with which QAT undoes its own folding."""
    value, gain, bias = layer.result, np.ones_like(layer.bias), layer.bias
    while (norm := only_consumer(value)) is not None and is_op(norm, "Div", "Add"):
        numbers = _per_channel(constant(norm.inputs[1]), len(bias), rank)
        if numbers is None or (norm.op_type == "Div" and not numbers.all()):
            return
        value = norm.outputs[0]
        gain, bias = (
            (gain, bias + numbers) if is_op(norm, "Add") else (gain / numbers, bias / numbers)
        )
    if norm is None or not is_op(norm, "BatchNormalization") or len(norm.outputs) > 1:
        return
    arrays = [array for value in norm.inputs[1:] if (array := constant(value)) is not None]
    if len(arrays) < 4:
        return
    gamma, beta, mean, variance = (array.astype(np.float64) for array in arrays)
    factor = gamma / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    layer.gain, layer.bias, layer.result = (
        gain * factor,
        (bias - mean) * factor + beta,
        norm.outputs[0],
    )


def _per_channel(array: np.ndarray | None, channels: int, rank: int) -> np.ndarray | None:
    shape = channels, *[1] * (rank - 2)
    if array is None or array.shape not in (shape, (1, *shape)):
        return None
    return array.ravel().astype(np.float64)
