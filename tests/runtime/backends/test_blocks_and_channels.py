"""Whole blocks, and what lies between convolutions, on codes with stock onnxruntime's bits."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from helpers import force_instruction_set, needs_tuned_kernels, run_stock
from instruction_sets import ARM, EVERY, X86, or_skipped
from qdq import Qdq, noise, silu
from qonnx_runtime import Session
from qonnx_runtime._backends.cpu.channels.lines import fit_lines
from qonnx_runtime._backends.cpu.plan import rewrite_for_cpu

pytestmark = needs_tuned_kernels
SAME = {"pads": [1] * 4}
# Many bands of rows, odd sizes in a batch, and next to nothing.
SIZES = ((1, 3, 90, 70), (3, 3, 18, 38), (1, 3, 2, 2))


def stem(g, channels, shape=("n", 3, "h", "w")):
    return g.conv(g.quantized(g.input(*shape)), channels, 3, 3, 3, **SAME)


def same_grid(g, x, op_type, *inputs, **attributes):
    """A step that moves values, between a DQ and a Q of the same grid."""
    return g.like(x, g.op(op_type, x, *inputs, **attributes))


def inverted_residual(g):
    x = stem(g, 24)
    for kernel, stride in ((3, 1), (5, 2)):
        y = silu(g, g.conv(x, 72, 24, 1, 1))
        window = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "group": 72}
        y = g.conv(g.conv(y, 72, 1, kernel, kernel, **window), 24, 72, 1, 1)
        x = g.quantized(g.op("Add", x, y)) if stride == 1 else y
    return x


def squeeze_and_excite(g):
    x = stem(g, 40)
    y = silu(g, g.conv(x, 40, 1, 3, 3, group=40, **SAME))
    pooled = g.quantized(g.op("GlobalAveragePool", y), 0.01)
    gate = g.conv(g.conv(pooled, 10, 40, 1, 1), 40, 10, 1, 1)
    gate = g.quantized(g.op("Sigmoid", gate), 1 / 200, 0)
    y = g.conv(g.quantized(g.op("Mul", gate, y), 0.02), 40, 40, 1, 1)
    return g.quantized(g.op("Add", y, x))


def broadcast_residual(g):
    x = stem(g, 16)
    one_pixel = g.conv(g.quantized(g.op("GlobalAveragePool", x), 0.01), 16, 16, 1, 1)
    return g.quantized(g.op("Add", one_pixel, x))


def groups(g):
    x = g.conv(stem(g, 48), 48, 16, 3, 3, group=3, **SAME)
    return g.conv(x, 96, 1, 3, 3, group=48, strides=[2, 2], **SAME)


def dense_block(g):
    features, channels = [stem(g, 24)], 24
    for _ in range(3):
        gain, shift, mean = g.random.normal(0, 1, (3, channels)).astype(np.float32)
        variance = g.random.uniform(0.5, 2, channels).astype(np.float32)
        gain[0] = 0
        x = g.op(
            "BatchNormalization", g.op("Concat", *features, axis=1), gain, shift, mean, variance
        )
        features.append(g.conv(g.quantized(g.op("Relu", x), zero=0), 20, channels, 3, 3, **SAME))
        channels += 20
    x = g.quantized(g.op("Concat", *features, axis=1))
    return g.quantized(g.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]))


def channel_shuffle(g):
    x = stem(g, 58, ("n", 3, 10, 14))
    for _ in range(2):
        halves = (same_grid(g, x, "Slice", *np.int64([[a], [a + 29], [1]])) for a in (0, 29))
        x = g.quantized(g.op("Concat", next(halves), g.conv(next(halves), 29, 29, 1, 1), axis=1))
        y = same_grid(g, x, "Reshape", np.int64([-1, 2, 29, 10, 14]))
        y = same_grid(g, y, "Transpose", perm=[0, 2, 1, 3, 4])
        x = same_grid(g, y, "Reshape", np.int64([-1, 58, 10, 14]))
    return g.conv(x, 8, 58, 1, 1)


def pyramid(g):
    x = stem(g, 20)
    y = g.conv(
        same_grid(g, x, "MaxPool", kernel_shape=[3, 3], strides=[2, 2], **SAME), 70, 20, 1, 1
    )
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    y = same_grid(g, y, "Resize", "", np.float32([1, 1, 2, 2]), **how)
    return g.conv(g.quantized(g.op("Concat", y, x, axis=1)), 8, 90, 1, 1)


def padded_shortcut(g):
    x = stem(g, 16)
    wide = same_grid(g, x, "Pad", np.int64([0, 5, 0, 0, 0, 11, 0, 0]))
    return g.conv(g.quantized(g.op("Add", g.conv(x, 32, 16, 1, 1), wide)), 8, 32, 1, 1)


def pixel_shuffles(g):
    x = stem(g, 36)
    for mode in ("DCR", "CRD"):
        x = g.conv(same_grid(g, x, "DepthToSpace", blocksize=2, mode=mode), 36, 9, 1, 1)
    return g.op("DepthToSpace", x, blocksize=3, mode="CRD")


def signed_codes(g):
    """As other tools write them: int8 activations, in onnxruntime's integer operators."""

    def conv(x, *shape, **window):
        weights = g.random.integers(-60, 60, shape, np.int8)
        scale = np.float32(0.02 / np.sqrt(weights[0].size))
        return g.op("QLinearConv", x, *grid, weights, scale, np.int8(0), *grid, **window)

    grid = np.float32(0.04), np.int8(-7)
    x = conv(g.op("QuantizeLinear", g.input("n", 3, "h", "w"), *grid), 24, 3, 3, 3, **SAME)
    x = g.op("MaxPool", conv(x, 24, 1, 3, 3, group=24, **SAME), kernel_shape=[2, 2])
    x = g.op("Concat", x, conv(x, 16, 24, 1, 1), axis=1)
    return g.op("DequantizeLinear", conv(x, 8, 40, 1, 1), *grid)


NETWORKS = {
    inverted_residual: {"IntegerBlockFromFloat": 1, "IntegerBlock": 2},
    squeeze_and_excite: {"IntegerBlockFromFloat": 1, "IntegerBlock": 3},
    broadcast_residual: {"IntegerBlockFromFloat": 1, "IntegerBlock": 1},
    groups: {"IntegerBlockFromFloat": 1},
    dense_block: {"GatherChannels": 4, "IntegerAveragePool": 1},
    channel_shuffle: {"GatherChannels": 3},
    pyramid: {"IntegerMaxPool": 1, "SpreadPixels": 1, "GatherChannels": 1},
    padded_shortcut: {"GatherChannels": 1},
    pixel_shuffles: {"SpreadPixels": 3},
    signed_codes: {"IntegerMaxPool": 1, "GatherChannels": 1},
}


def model_of(network, seed=0):
    g = Qdq(seed)
    return g.model(network(g))


@pytest.mark.parametrize("network", NETWORKS)
def test_it_stays_on_our_kernels(network):
    graph = rewrite_for_cpu(ir.from_proto(model_of(network)), ort.SessionOptions()).model.graph
    ours = Counter(node.op_type for node in graph if node.domain == "qonnx_kernels")
    others = Counter(node.op_type for node in graph) - ours
    assert {name: ours[name] for name in NETWORKS[network]} == NETWORKS[network]
    # Only the result goes back to planes and floats.
    assert others <= Counter(
        Transpose=1, DequantizeLinear=1, QuantizeLinear=network is signed_codes
    )


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("name", or_skipped([*X86, *ARM[1:]]))
def test_it_keeps_the_bits(network, name, monkeypatch):
    force_instruction_set(name, monkeypatch)
    proto = model_of(network, seed := EVERY.index(name))
    session = Session(proto, threads=1 + seed % 2)
    for size in [(2, 3, 10, 14)] if network is channel_shuffle else SIZES:
        stock = run_stock(proto, noise(*size))[0]
        assert len(np.unique(stock)) > 3
        np.testing.assert_array_equal(session.run(noise(*size))[0], stock, strict=True)


def test_lines_give_every_code_or_none():
    random, codes = np.random.default_rng(0), np.arange(256, dtype=np.float32)
    slopes = np.float32([0, 0.5, -0.5, 900, -900, *random.normal(0, 2, 400)])[:, None]
    offsets = np.float32([7, 0, 200, -9e4, 9e4, *random.normal(50, 200, 400)])[:, None]
    tables = np.rint(slopes * codes + offsets).clip(3, 240).astype(np.uint8)
    lines = fit_lines(tables)
    real = np.float64(lines.slopes[:, None]) * codes + lines.offsets[:, None]
    np.testing.assert_array_equal(np.rint(np.float32(real)).clip(lines.least, lines.most), tables)
    tables[1, 100] += 2
    assert fit_lines(tables) is None
