"""Run a float depthwise layer on pixels, where onnxruntime would convert them there and back."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, operand
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.windows import read_windows
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.matching.forms import maker
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.probe import Probe
from qonnx_runtime._backends.matching.reasons import fixed, require
from qonnx_runtime._backends.matching.substitute import substitute

# How many channels onnxruntime keeps side by side depends on the CPU, and the graph does not say.
_BLOCK_SIZES = (8, 16)
_BLOCKS = Op("ReorderInput", "x", name="blocks", once=True, channels_last=1)
_LAYER = Op("nchwc.Conv", _BLOCKS, Const("weights"), name="layer", once=True)


@fusion(Op("ReorderOutput", _LAYER, channels_last=1), "FloatDepthwise")
def float_depthwise(found: Match, _: Backend) -> None:
    layer, weights = maker(found["layer"]), found.array("weights")
    require(weights.shape[:2] == (layer.attributes.get_int("group"), 1), "it is not depthwise")
    require(np.isfinite(weights).all() and not operand(layer, 3), "it has a sum, or NaN")
    bias = fixed(layer.inputs[2], "bias") if operand(layer, 2) else np.full(len(weights), -0.0, "f")
    channels, kernel = found.node.attributes.get_int("channels", 0), weights.shape[2:]
    windows, bias = read_windows(layer, kernel), bias[:channels]
    choices = [
        weights.reshape(-1, *kernel, size)
        .transpose(1, 2, 0, 3)
        .reshape(*kernel, -1)[..., :channels]
        for size in _BLOCK_SIZES
        if len(weights) % size == 0
    ]

    assert layer.graph is not None
    probe = Probe(layer.graph.opset_imports)
    x = theirs = probe.input("x", ir.DataType.FLOAT)
    for node in (maker(found["blocks"]), layer, found.node):
        arrays = (constant(value) for value in node.inputs[1:])
        theirs = probe.copy(
            node, [theirs, *(a if a is None else probe.constant(a) for a in arrays)]
        )
    results = [theirs]
    for choice in choices:
        inputs = [x, probe.constant(choice), probe.constant(bias)]
        results.append(probe.add(ir.node("FloatDepthwise", inputs, windows, domain=KERNEL_DOMAIN)))
    # Wide enough for onnxruntime's kernels for the edges and for the middle.
    sides = np.multiply(kernel, windows["dilations"]) + np.multiply(windows["strides"], (1, 9))
    sample = np.random.default_rng(0).standard_normal((1, *sides, channels), np.float32)
    wanted, *ours = probe.open([(y, ir.DataType.FLOAT) for y in results]).run(None, {"x": sample})
    right = [choice for choice, y in zip(choices, ours, strict=True) if np.array_equal(y, wanted)]
    require(right, "onnxruntime sums it in another order")
    substitute(found.result, "FloatDepthwise", [found["x"], right[0], bias], windows)
