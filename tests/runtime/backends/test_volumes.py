"""Convolutions over three axes run on the kernels for two, with a plain session's bits."""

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
        ((2, 3, 3), {"auto_pad": "SAME_LOWER", "strides": [2, 2, 2]}, 1),
    ],
)
def test_each_shape_of_window(kernel, options, stacks):
    g = Qdq()
    x = g.quantized(g.input("n", 6, "d", "h", "w"))
    y = g.conv(x, 12, 6 // options.get("group", 1), *kernel, **options)
    kernels = compared(g.model(y), [[noise(2, 6, 5, 7, 8)], [noise(1, 6, 4, 5, 3)]])
    assert (kernels["IntegerConv"], kernels["StackFrames"]) == (1, stacks)
