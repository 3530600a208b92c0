"""Convolutions over three axes run on the kernels for two, with a plain session's bits."""

import numpy as np
import pytest

from helpers import needs_tuned_kernels
from qdq import Qdq, noise
from stock_comparison import compared


@needs_tuned_kernels
@pytest.mark.parametrize(
    ("kernel", "options", "stacks"),
    [
        ((1, 3, 3), {"strides": [1, 2, 1], "pads": [0, 1, 0, 0, 1, 2], "group": 2}, 0),
        ((3, 1, 1), {"strides": [2, 1, 1], "pads": [1, 0, 0, 2, 0, 0], "group": 6}, 0),
        ((1, 1, 1), {}, 0),
        ((1, 1, 1), {"strides": [2, 2, 2]}, 1),
        ((3, 2, 3), {"dilations": [2, 1, 1], "pads": [2, 0, 1, 1, 1, 1]}, 1),
        ((3, 3, 3), {"pads": [1] * 6, "group": 3}, 1),
        ((2, 3, 3), {"auto_pad": "SAME_LOWER", "strides": [2, 2, 2]}, 1),
    ],
)
def test_each_shape_of_window(kernel, options, stacks):
    g = Qdq()
    x = g.quantized(g.input("n", 6, "d", "h", "w"))
    y = g.conv(x, 12, 6 // options.get("group", 1), *kernel, **options)
    kernels = compared(g.model(y), [[noise(2, 6, 5, 7, 8)], [noise(1, 6, 4, 5, 3)]])
    assert (kernels["IntegerConv"], kernels["StackFrames"]) == (1, stacks)


def test_a_depthwise_layer_stays_with_onnxruntime():
    g = Qdq()
    y = g.conv(g.quantized(g.input(1, 6, 5, 7, 8)), 6, 1, 3, 3, 3, group=6)
    assert "StackFrames" not in compared(g.model(y), [[noise(1, 6, 5, 7, 8)]])


@needs_tuned_kernels
def test_volumes_whose_inputs_are_rounded_as_the_model_runs():
    g = Qdq()
    y = g.input("n", 8, "d", "h", "w")
    for kernel in ((3, 3, 3), (1, 3, 3), (3, 1, 1)):
        codes, scale, zero = g.dynamic_codes(y)
        weights = g.random.integers(-64, 64, (8, 8, *kernel), np.int8)
        y = g.op("ConvInteger", codes, weights, zero, pads=[size // 2 for size in kernel] * 2)
        y = g.op("LeakyRelu", g.op("Mul", g.op("Cast", y, to=1), g.op("Mul", scale, 0.004)))
    kernels = compared(g.model(y), [[noise(2, 8, 4, 5, 6)], [noise(1, 8, 1, 9, 3)]])
    assert kernels == {"DynamicConv": 3, "StackFrames": 1}
