"""Random networks of convolutions and channel moves give stock onnxruntime's bits."""

import warnings

import numpy as np
import pytest

from helpers import needs_tuned_kernels, run_stock
from qdq import Qdq, noise
from qonnx_runtime import Session


def random_step(g, pool, axes):
    """A new (tensor, channels) from those in `pool`, which all have the same pixels."""
    random = g.random
    (x, channels), (other, others) = (pool[-1 - random.integers(min(n, len(pool)))] for n in (2, 9))
    ones, same = [1] * axes, {"pads": [1] * 2 * axes}
    match random.choice(
        ["conv", "depthwise", "concat", "slice", "pad", "norm", "pool", "sum", "gate"]
    ):
        case "conv":
            count = int(random.integers(1, 80))
            return g.conv(x, count, channels, *ones), count
        case "depthwise":
            return g.conv(x, channels, 1, *[3] * axes, group=channels, **same), channels
        case "concat":
            return g.quantized(g.op("Concat", x, other, axis=1)), channels + others
        case "slice":
            start, step = random.integers(channels), random.integers(1, 3)
            part = g.op("Slice", x, *np.int64([[start], [999], [1], [step]]))
            return g.like(x, part), len(range(start, channels, step))
        case "pad":
            pads = np.int64([0, 2, *[0] * axes, 0, 3, *[0] * axes])
            return g.quantized(
                g.op("Pad", x, pads, np.float32(random.choice([0, 0.7])))
            ), channels + 5
        case "norm":
            gain, shift = random.normal(0, 1, (2, channels, *ones)).astype(np.float32)
            return g.quantized(g.op("Relu", g.op("Sub", shift, g.op("Mul", x, gain)))), channels
        case "pool":
            window = {"kernel_shape": [3] * axes, **same}
            if random.integers(2):
                return g.like(x, g.op("MaxPool", x, **window)), channels
            counts = int(random.integers(2))
            return g.quantized(g.op("AveragePool", x, count_include_pad=counts, **window)), channels
        case "sum":
            return g.quantized(g.op("Add", g.conv(other, channels, others, *ones), x)), channels
    means = g.quantized(g.op("GlobalAveragePool", x), 0.02)
    gate = g.conv(means, channels, channels, *ones)
    return g.quantized(g.op("Mul", *random.permutation([x, gate]).tolist())), channels


@needs_tuned_kernels
@pytest.mark.parametrize("seed", range(24))
def test_a_random_network(seed):
    g, axes = Qdq(seed), 1 if seed % 4 == 0 else 2
    x = g.quantized(g.input("n", 3, *"hw"[:axes]))
    pool = [(g.conv(x, 17, 3, *[1] * axes), 17)]
    for _ in range(12):
        pool.append(random_step(g, pool, axes))
    proto = g.model(pool[-1][0], pool[g.random.integers(12)][0])
    with warnings.catch_warnings(action="error"):
        session = Session(proto, threads=1 + seed % 2)
    assert session.kernels
    for size in ((1, 3, 41, 37), (2, 3, 3, 3)):
        x = noise(*size[: 2 + axes], seed=seed)
        for ours, stock in zip(session.run(x), run_stock(proto, x), strict=True):
            np.testing.assert_array_equal(ours, stock, strict=True)
