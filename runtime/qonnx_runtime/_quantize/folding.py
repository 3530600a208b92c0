"""Fold what scales or shifts a layer's channels into its float weight and its bias.

onnxruntime does this for a Conv alone, and only if the constant is the second operand.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    is_op,
    only_consumer,
    operand,
    replace,
)

# Under this key, a layer that was another operator in the user's file has that one's name.
WRITTEN_AS = "qonnx_written_as"


def fold_into_layers(graph: ir.Graph) -> None:
    for node in list(graph):
        weight = constant(operand(node, 1))
        if weight is None or weight.dtype != np.float32:
            continue
        if is_op(node, "MatMul") and weight.ndim == len(first_input(node).shape or ()) == 2:
            node.op_type, node.metadata_props[WRITTEN_AS] = "Gemm", "MatMul"
        if (axis := _channel_axis(node)) is not None:
            _fold_steps_after(node, weight, axis)


def _channel_axis(node: ir.Node) -> int | None:
    """Of the weight, if it has one slice for each output channel."""
    if is_op(node, "Gemm"):
        return 1 - node.attributes.get_int("transB", 0)
    if is_op(node, "ConvTranspose") and node.attributes.get_int("group", 1) == 1:
        return 1
    return 0 if is_op(node, "Conv") else None


def _fold_steps_after(node: ir.Node, weight: np.ndarray, axis: int) -> None:
    channels, result = weight.shape[axis], node.outputs[0]
    given = np.zeros(1) if operand(node, 2) is None else constant(node.inputs[2])
    if given is None or given.shape not in ((), (1,), (channels,), (1, channels)):
        return
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    gain, bias = np.full(channels, alpha), np.zeros(channels) + beta * given.ravel()
    while (step := only_consumer(result)) is not None:
        if (affine := _as_affine(step, result, channels, weight.ndim)) is None:
            break
        gain, bias, result = gain * affine[0], bias * affine[0] + affine[1], step.outputs[0]
    if result is node.outputs[0] and alpha == beta == 1:
        return
    builder = Builder(node, str(node.name))
    folded = weight * gain.reshape(-1, *[1] * (weight.ndim - 1 - axis))
    node.resize_inputs(3)
    node.replace_input_with(1, builder.constant("float_weight", folded.astype(np.float32)))
    node.replace_input_with(2, builder.constant("float_bias", bias.astype(np.float32)))
    for name in ("alpha", "beta"):
        node.attributes.pop(name, None)
    if result is not node.outputs[0]:
        replace(result, node.outputs[0])


def _as_affine(
    step: ir.Node, x: ir.Value, channels: int, rank: int
) -> tuple[np.ndarray | float, np.ndarray | float] | None:
    """The gain and the shift that `step` applies to each channel of `x`."""
    others = [array for value in step.inputs if (array := constant(value)) is not None]
    if len(others) != len(step.inputs) - 1 or not all(np.isfinite(a).all() for a in others):
        return None
    if is_op(step, "BatchNormalization") and len(step.outputs) == 1 and step.inputs[0] is x:
        gamma, beta, mean, variance = (array.astype(np.float64) for array in others)
        factor = gamma / np.sqrt(variance + step.attributes.get_float("epsilon", 1e-5))
        return factor, beta - mean * factor
    if not is_op(step, "Add", "Sub", "Mul", "Div") or others[0].ndim > rank:
        return None
    shape = (1,) * (rank - others[0].ndim) + others[0].shape
    if others[0].size != shape[1] or shape[1] not in (1, channels):
        return None
    numbers, is_first = others[0].ravel().astype(np.float64), step.inputs[0] is x
    if is_op(step, "Div"):
        return (1 / numbers, 0) if is_first and numbers.all() else None
    if is_op(step, "Sub"):
        return (1, -numbers) if is_first else (-1, numbers)
    return (1, numbers) if is_op(step, "Add") else (numbers, 0)
