"""Run a float depthwise layer on pixels, where onnxruntime would convert them there and back."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, operand
from qonnx_runtime._backends.cpu.float_pixels import BLOCKED
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.convolutions import read_windows
from qonnx_runtime._backends.rewrites.matching import next_step
from qonnx_runtime._backends.rewrites.probe import Probe
from qonnx_runtime._backends.rewrites.substitute import substitute

# How many channels onnxruntime keeps side by side depends on the CPU, and the graph does not say.
_BLOCK_SIZES = (8, 16)
_UNDERSTOOD = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}


def substitute_float_depthwise(model: ir.Model) -> None:
    for first in model.graph:
        layer = next_step(first.outputs[0]) if _converts_pixels(first, "ReorderInput") else None
        last = next_step(layer.outputs[0]) if layer and layer.op_type == "Conv" else None
        if layer and last and _converts_pixels(last, "ReorderOutput"):
            _substitute(model, [first, layer, last])


def _converts_pixels(node: ir.Node, op_type: str) -> bool:
    is_ours = (node.domain, node.op_type) == (BLOCKED, op_type)
    return is_ours and node.attributes.get_int("channels_last") == 1


def _substitute(model: ir.Model, nodes: list[ir.Node]) -> None:
    first, layer, last = nodes
    weights, channels = constant(layer.inputs[1]), last.attributes.get_int("channels", 0)
    if weights is None or weights.shape[:2] != (layer.attributes.get_int("group"), 1):
        return
    bias = constant(layer.inputs[2]) if operand(layer, 2) else np.full(len(weights), -0.0, "f")
    windows = read_windows(layer, weights.shape[2:])
    if (
        bias is None
        or windows is None
        or operand(layer, 3)
        or layer.attributes.keys() - _UNDERSTOOD
    ):
        return
    if not np.isfinite(weights).all():
        return
    choices = [
        weights.reshape(-1, *weights.shape[2:], size).transpose(1, 2, 0, 3)
        for size in _BLOCK_SIZES
        if len(weights) % size == 0
    ]
    choices = [each.reshape(*weights.shape[2:], -1)[..., :channels] for each in choices]

    probe = Probe(model.opset_imports)
    x = theirs = probe.input("x", ir.DataType.FLOAT)
    for node in nodes:
        arrays = (constant(value) for value in node.inputs[1:])
        theirs = probe.copy(
            node, [theirs, *(a if a is None else probe.constant(a) for a in arrays)]
        )
    results = [theirs]
    for choice in choices:
        operands = [x, probe.constant(choice), probe.constant(bias[:channels])]
        results.append(
            probe.add(ir.node("FloatDepthwise", operands, windows, domain=KERNEL_DOMAIN))
        )
    # Wide enough for onnxruntime's kernels for the edges and for the middle.
    sides = np.multiply(weights.shape[2:], windows["dilations"]) + np.multiply(
        windows["strides"], (1, 9)
    )
    sample = np.random.default_rng(0).standard_normal((1, *sides, channels), np.float32)
    wanted, *ours = probe.open([(y, ir.DataType.FLOAT) for y in results]).run(None, {"x": sample})
    for choice, y in zip(choices, ours, strict=True):
        if np.array_equal(y, wanted):
            constants = {"weights": choice, "bias": bias[:channels]}
            substitute(
                last.outputs[0], "FloatDepthwise", [first_input(first)], constants, **windows
            )
            return
