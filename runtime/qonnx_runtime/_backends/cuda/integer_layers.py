"""Give our integer kernels each layer that onnxruntime runs in integers on the CPU."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    constant,
    first_input,
    only_use,
    operand,
)
from qonnx_core.graph.layers import Layer, find_layers, match_layer
from qonnx_runtime._backends.cuda.layout import substitute_channels_last
from qonnx_runtime._backends.cuda.qdq import grid_of, target_of
from qonnx_runtime._backends.inference.sizes import have_one_shape
from qonnx_runtime._backends.rewrites.convolutions import (
    as_signed,
    is_dense_or_depthwise,
    read_convolution,
)
from qonnx_runtime._backends.rewrites.matching import as_floats, made_by, matches, next_step
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, is_kernel, substitute

# A grouped convolution runs as a dense one that is mostly zeros, up to this many weights.
_MOST_DENSE_WEIGHTS = 1 << 24


def substitute_layers(graph: ir.Graph) -> None:
    for node in graph:
        if matches(node, "MatMulInteger"):
            _substitute_integer_product(node)
        elif matches(node, "Conv", "Gemm", "MatMul") and (layer := match_layer(node)):
            (_substitute_convolution if node.op_type == "Conv" else _substitute_product)(layer)


def layers_left_in_float(graph: ir.Graph) -> list[str]:
    """Those with codes on both sides. Call it before their weights are folded."""
    return [
        layer.name
        for layer in find_layers(graph)
        if (layer.source and layer.weight) or matches(layer.node, "ConvInteger", "MatMulInteger")
    ]


def _read_sums(layer: Layer) -> tuple[np.ndarray, np.ndarray] | None:
    """For each channel, the real value of 1 in its int32 sums, and its int32 bias."""
    grid, weight = grid_of(layer.source), layer.weight
    if grid is None or layer.transpose or not matches(weight, "DequantizeLinear"):
        return None
    codes, scale = constant(weight.inputs[0]), constant(weight.inputs[1])
    if codes is None or scale is None or codes.ndim < 2:
        return None
    axis, channels = layer.channel_axis, codes.shape[layer.channel_axis]
    if scale.size != 1 and weight.attributes.get_int("axis", 1) % codes.ndim != axis:
        return None
    if scale.size not in (1, channels):
        return None
    scale = np.broadcast_to(grid.scale * scale.ravel(), channels)
    if (given := operand(layer.node, 2)) is None:
        return scale, np.zeros(channels, np.int32)
    if (stored := made_by(given, "DequantizeLinear")) is None:
        return None
    bias, bias_scale = constant(stored.inputs[0]), constant(stored.inputs[1])
    if bias is None or bias.dtype != np.int32 or bias.shape not in ((channels,), (1, channels)):
        return None
    zero = np.zeros(()) if operand(stored, 2) is None else constant(stored.inputs[2])
    if zero is None or zero.any() or bias_scale is None or bias_scale.size not in (1, channels):
        return None
    return (scale, bias.ravel()) if np.allclose(bias_scale.ravel(), scale, 1e-3, 0) else None


def _requantization(
    sums: tuple[np.ndarray, np.ndarray], target: ir.Node
) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
    """The constants and attributes that take a layer's sums to the codes of `target`."""
    grid = grid_of(target)
    assert grid is not None
    with np.errstate(all="ignore"):
        constants = {"scale": sums[0] / grid.scale, "bias": sums[1], "table": IDENTITY}
    return (constants, {"y_zero": grid.zero}) if np.isfinite(constants["scale"]).all() else None


def _substitute_convolution(layer: Layer) -> None:
    sums, target, source, weight = (
        _read_sums(layer),
        target_of(layer.node),
        layer.source,
        layer.weight,
    )
    if sums is None or target is None or source is None or weight is None:
        return
    x = first_input(source)
    found = read_convolution(
        layer.node, x, weight.inputs[0], operand(source, 2), operand(weight, 2)
    )
    if found is None or (stage := _requantization(sums, target)) is None:
        return
    weights, attributes = found
    if not is_dense_or_depthwise(weights, attributes):
        if weights.size * attributes["group"] > _MOST_DENSE_WEIGHTS:
            return
        weights = _block_diagonal(weights, attributes["group"], attributes["w_zero"])
        attributes["group"] = 1
    attributes |= stage[1] | {"channels_first": 0}
    constants, result = {"weights": weights} | stage[0], target.outputs[0]
    substitute_channels_last(
        layer.node, result, "IntegerConv", x, weights.ndim, constants, **attributes
    )


def _block_diagonal(weights: np.ndarray, groups: int, zero: int) -> np.ndarray:
    outputs, inputs, *kernel = weights.shape
    dense = np.full((outputs, groups, inputs, *kernel), zero, np.int8)
    dense[np.arange(outputs), np.arange(outputs) // (outputs // groups)] = weights
    return dense.reshape(outputs, groups * inputs, *kernel)


def _read_matrix(codes: ir.Value | None, zero: ir.Value | None) -> tuple[np.ndarray, int] | None:
    weights, w_zero = constant(codes), np.zeros(()) if zero is None else constant(zero)
    if weights is None or w_zero is None or weights.ndim != 2:
        return None
    return as_signed(weights, w_zero)


def _substitute_product(layer: Layer) -> None:
    node, sums, grid = layer.node, _read_sums(layer), grid_of(layer.source)
    if sums is None or grid is None or layer.source is None or layer.weight is None:
        return
    matrix = _read_matrix(layer.weight.inputs[0], operand(layer.weight, 2))
    if matrix is None:
        return
    constants = {"weights": matrix[0].T if layer.channel_axis == 0 else matrix[0]}
    attributes: dict[str, Any] = {"x_zero": grid.zero, "w_zero": matrix[1]}
    if (target := target_of(layer.node)) and (stage := _requantization(sums, target)):
        kernel, result = "IntegerMatMul", target.outputs[0]
        constants, attributes = constants | stage[0], attributes | stage[1]
    else:
        kernel, (result, shift) = (
            "IntegerMatMulToFloat",
            _then(node.outputs[0], "Add", len(sums[0])),
        )
        constants |= {"scale": sums[0], "bias": sums[1], "float_bias": shift}
    _substitute_named(node, result, kernel, first_input(layer.source), constants, attributes)


def _substitute_integer_product(node: ir.Node) -> None:
    """MatMulInteger -> Cast -> [Mul] -> [Add]"""
    x, floats = first_input(node), as_floats(node.outputs[0])
    x_zero = np.zeros((), np.uint8) if operand(node, 2) is None else constant(node.inputs[2])
    matrix = _read_matrix(node.inputs[1], operand(node, 3))
    if matrix is None or x_zero is None or x_zero.size != 1 or x.dtype != ir.DataType.UINT8:
        return
    if floats is None:
        return
    channels = matrix[0].shape[1]
    scaled, scale = _then(floats, "Mul", channels)
    result, shift = _then(scaled, "Add", channels)
    bias = np.zeros(channels, np.int32)
    constants = {"weights": matrix[0], "scale": scale, "bias": bias, "float_bias": shift}
    attributes = {"x_zero": x_zero.item(), "w_zero": matrix[1]}
    _substitute_named(node, result, "IntegerMatMulToFloat", x, constants, attributes)


def _then(value: ir.Value, op_type: str, channels: int) -> tuple[ir.Value, np.ndarray]:
    """The result of a Mul or an Add along the last axis after `value`, and its constant.

    Where there is none, it is `value`, and what leaves every number as it is: 1, or -0.
    """
    if (step := next_step(value, op_type)) is not None:
        array = constant(step.inputs[1 if step.inputs[0] is value else 0])
        if array is not None and array.shape in ((), (1,), (channels,)):
            return step.outputs[0], np.broadcast_to(array, channels)
    return value, np.full(channels, 1.0 if op_type == "Mul" else -0.0, np.float32)


def _substitute_named(
    layer: ir.Node,
    result: ir.Value,
    kernel: str,
    x: ir.Value,
    constants: dict[str, np.ndarray],
    attributes: dict[str, Any],
) -> None:
    last = result.producer()
    assert last is not None
    # The kernel takes the name of the last node that it replaces.
    last.name = layer.name
    substitute(result, kernel, [x], constants, **attributes)


def fuse_residuals(graph: ir.Graph) -> None:
    """A sum goes into the convolution that makes one of its terms, if neither is broadcast."""
    for node in graph:
        if not is_kernel(node, "IntegerAdd") or not have_one_shape(node.inputs[0], node.inputs[1]):
            continue
        for place in (0, 1):
            term = node.inputs[place]
            layer = term.producer() if term is not None and only_use(term) else None
            if is_kernel(layer, "IntegerConv"):
                inputs = [*layer.inputs, node.inputs[1 - place], node.inputs[2]]
                attributes = {**layer.attributes, **node.attributes, "residual_first": place}
                node.name = layer.name
                substitute(node.outputs[0], "IntegerConvAdd", inputs, {}, [], **attributes)
                break
