"""Standard forms that the NPU refuses or would run badly, and what stands in their place."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.bounds import Bounds, unrounded
from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    is_op,
    only_consumer,
    operand,
    producer,
    replace,
)
from qonnx_core.graph.traits import Trait, has_trait

# A score this far below the largest gets a weight that 16 bits round to zero.
_OUT_OF_SIGHT = 16


def adapt(model: ir.Model) -> None:
    graph = model.graph
    for node in list(graph):
        if node.graph is None:
            continue
        if is_op(node, "MatMul"):
            _as_gemm(node)
        elif is_op(node, "Conv", "ConvTranspose", "Gemm"):
            _take_shifts(node)
        elif is_op(node, "Where"):
            _drop_nan_guard(node)
        elif is_op(node, "Gather"):
            _scale_rows_afterwards(node)
        elif is_op(node, "InstanceNormalization", "GroupNormalization"):
            _as_layer_norm(node)


def prepare_for_fillers(model: ir.Model) -> None:
    graph = model.graph
    for node in list(graph):
        if is_op(node, "QuantizeLinear") and node.outputs[0].dtype == ir.DataType.UINT16:
            _keep_apart(node)
    if any(is_op(node, "Softmax") for node in graph):
        _shrink_masks(graph, Bounds(graph, model.opset_imports[""]))


def as_one_operator(call: ir.Node, function: str) -> None:
    """ONNX's own HardSigmoid or HardSwish is one table there, and our function four passes."""
    slope = {"alpha": 1 / 6} if function == "HardSigmoid" else {}
    replace(call.outputs[0], Builder(call, str(call.name)).op(function, first_input(call), **slope))


def _keep_apart(quantize: ir.Node) -> None:
    """From a DQ, or from the filler that a tensor with other readers gets.

    The NPU skips a step from 16 bits to 16, and then reads the next bias at the wrong scale.
    """
    x = first_input(quantize)
    if producer(x, "DequantizeLinear") or only_consumer(x) is None:
        builder = Builder(quantize, str(quantize.name))
        quantize.replace_input_with(0, builder.op("Mul", x, np.float32(1)))


def _scale_rows_afterwards(lookup: ir.Node) -> None:
    """Only a layer's weight may have a scale for each channel, so an embedding looks its own up."""
    if (table := producer(first_input(lookup), "DequantizeLinear")) is None:
        return
    codes, scale, zero = (constant(operand(table, place)) for place in range(3))
    if codes is None or scale is None or scale.size == 1 or np.any(zero):
        return
    if lookup.attributes.get_int("axis", 0) or table.attributes.get_int("axis", 1):
        return
    builder, ids = Builder(lookup, str(lookup.name)), lookup.inputs[1]
    steps = builder.op("DequantizeLinear", first_input(table), np.float32(1), codes.dtype.type(0))
    scales = scale.reshape(-1, *[1] * (codes.ndim - 1))
    rows = (builder.op("Gather", each, ids) for each in (steps, scales))
    replace(lookup.outputs[0], builder.op("Mul", *rows))


def _as_layer_norm(norm: ir.Node) -> None:
    """That is the one norm which the NPU has in 16 bits."""
    x, gain, shift = first_input(norm), *(constant(operand(norm, place)) for place in (1, 2))
    if x.shape is None or not x.shape.is_static() or gain is None or shift is None:
        return
    builder, shape = Builder(norm, str(norm.name)), list(x.shape.numpy())
    groups = norm.attributes.get_int("num_groups", shape[1])
    ones = np.ones(np.prod(shape[1:]) // groups, np.float32)
    rows = builder.op("Reshape", x, [shape[0], groups, ones.size])
    epsilon = norm.attributes.get_float("epsilon", 1e-5)
    y = builder.op("LayerNormalization", rows, ones, 0 * ones, epsilon=epsilon)
    y = builder.op("Reshape", y, shape)
    for op_type, array in (("Mul", gain), ("Add", shift)):
        by_channel = np.repeat(array, shape[1] // array.size).reshape(-1, *[1] * (len(shape) - 2))
        y = builder.op(op_type, y, by_channel)
    replace(norm.outputs[0], y)


def _shift_after(y: ir.Value, channels: int | None = None) -> tuple[np.ndarray, ir.Value] | None:
    """A constant that is added to `y`: one number, or one for each of its last axis' channels."""
    step = only_consumer(y)
    if step is None or not (is_op(step, "Add") or (is_op(step, "Sub") and step.inputs[0] is y)):
        return None
    array = constant(step.inputs[step.inputs[0] is y])
    if array is None or array.shape not in ((), (channels,)):
        return None
    return -array if is_op(step, "Sub") else array, step.outputs[0]


def _take_shifts(layer: ir.Node) -> None:
    """The bias takes them, so that the layer's result goes straight into its Q."""
    y = layer.outputs[0]
    bias = np.float32(0) if operand(layer, 2) is None else constant(layer.inputs[2])
    if bias is None or y.shape is None or layer.attributes.get_float("beta", 1.0) != 1:
        return
    while shift := _shift_after(y):
        bias = np.zeros(y.shape.numpy()[1], np.float32) + bias.ravel() + shift[0]
        layer.resize_inputs(3)
        layer.replace_input_with(2, Builder(layer, str(layer.name)).constant("bias", bias))
        replace(shift[1], y)


def _as_gemm(product: ir.Node) -> None:
    """A Gemm takes the bias in 32 bits, where an Add would need the product in 16."""
    x, weight, y = *product.inputs, product.outputs[0]
    if weight is None or constant(unrounded(weight)) is None or len(weight.shape or ()) != 2:
        return
    if y.shape is None or not y.shape.is_static():
        return
    (depth, width), shape = weight.shape.numpy(), list(y.shape.numpy())  # type: ignore[union-attr]
    bias, result = np.zeros(width, np.float32), y
    while shift := _shift_after(result, width):
        bias, result = bias + shift[0], shift[1]
    if result is y:
        return
    builder, quantize = Builder(product, str(product.name)), only_consumer(result)
    rows = builder.op("Gemm", builder.op("Reshape", x, [-1, depth]), weight, bias)
    if quantize is not None and is_op(quantize, "QuantizeLinear"):
        parameters = quantize.inputs[1:]
        rows = builder.op("QuantizeLinear", rows, *parameters)
        rows = builder.op("DequantizeLinear", rows, *parameters)
    replace(result, builder.op("Reshape", rows, shape))


def _drop_nan_guard(choice: ir.Node) -> None:
    """PyTorch's attention zeroes a row that is all masked. With a finite mask, none is NaN."""
    test, weights = producer(choice.inputs[0], "IsNaN"), choice.inputs[2]
    if test is not None and test.inputs[0] is weights and producer(weights, "Softmax"):
        replace(choice.outputs[0], weights)  # type: ignore[arg-type]


def _shrink_masks(graph: ir.Graph, bounds: Bounds) -> None:
    """A mask of -1e9 would leave no step for the scores. One just past their range will do."""
    lowest: dict[tuple[ir.Node, int], float] = {}
    for softmax in (node for node in graph if is_op(node, "Softmax")):
        if (masking := producer(first_input(softmax), "Add", "Where")) is None:
            continue
        operands = masking.inputs[is_op(masking, "Where") :]
        mask, scores = sorted(operands, key=lambda value: bounds.reached(value)[0])
        low, high = bounds.reached(scores)
        least = low - max(high, 0) * is_op(masking, "Add") - _OUT_OF_SIGHT
        uses = [(masking, masking.inputs.index(mask))]
        for node, place in uses:
            if constant(value := node.inputs[place]) is not None:
                lowest[node, place] = min(least, lowest.get((node, place), 0))
            elif (maker := value and value.producer()) and _hands_on(maker, bounds):
                uses += [
                    (maker, i)
                    for i, x in enumerate(maker.inputs)
                    if x and x.dtype == ir.DataType.FLOAT
                ]
    for (node, place), least in lowest.items():
        if (array := constant(node.inputs[place])) is not None and array.min() < least:
            shrunk = Builder(node, str(node.name)).constant(
                "mask", array.clip(min=np.float32(least))
            )
            node.replace_input_with(place, shrunk)


def _hands_on(node: ir.Node, bounds: Bounds) -> bool:
    """Whether a mask's constant passes it unchanged, if at all. A product takes zeros and ones."""
    if is_op(node, "Mul"):
        return (0, 1) in map(bounds.reached, node.inputs)
    return is_op(node, "Where", "Cast") or has_trait(node, Trait.REARRANGES)
