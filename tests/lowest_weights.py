"""Layers with many weights of -128, which overflow on Arm where their inputs have the lowest code.

All scales are powers of two, so float arithmetic gives the right codes on every CPU.
"""

import numpy as np
import torch
import torch.nn.functional as F

from helpers import Lambda, rounded
from qdq import Qdq

LAYERS = {
    "dense": ("Conv", (64, 64, 3, 3), {}),
    "depthwise": ("Conv", (64, 1, 3, 3), {"group": 64}),
    "matmul": ("MatMul", (16, 16), {}),
}


def images_with_lowest_codes():
    return torch.randn(1, 64, 3, 16, generator=torch.Generator().manual_seed(0)).relu()


def weight_codes(shape, lowest=-128):
    random = np.random.default_rng(0)
    return np.where(random.random(shape) < 0.4, lowest, random.integers(0, 128, shape)).astype("i1")


def peer_file(kind, codes, lowest=-128):
    """As another tool writes it. Its inputs have 7 bits, so it is safe on x86."""
    g, (op_type, shape, attributes), least = Qdq(), LAYERS[kind], np.iinfo(codes).min
    x, step = g.input(1, 64, 3, 16), np.float32(2**-5)
    x = g.op("QuantizeLinear", x, step, codes(least))
    if codes is np.uint8:
        x = g.op("Clip", x, codes(0), codes(127))
    x = g.op("DequantizeLinear", x, step, codes(least))
    weight = g.op("DequantizeLinear", weight_codes(shape, lowest), 2.0**-7, np.int8(0))
    y = g.op("QuantizeLinear", g.op(op_type, x, weight, **attributes), 0.25, codes(least + 128))
    return g.model(g.op("DequantizeLinear", y, 0.25, codes(least + 128)))


def exported_model(lowest=-128):
    dense, depthwise, matmul = (
        torch.from_numpy(weight_codes(shape, lowest)) / 128 for _, shape, _ in LAYERS.values()
    )

    def forward(_, x):
        x = F.conv2d(rounded(x, 2**-5, 0, 127), rounded(dense, 2**-7), padding=1)
        x = F.conv2d(rounded(x, 0.125, 0, 127), rounded(depthwise, 2**-7), padding=1, groups=64)
        return rounded(rounded(x, 0.125, 0, 127) @ rounded(matmul, 2**-7), 0.5)

    return Lambda(forward)
