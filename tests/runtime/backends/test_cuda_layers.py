"""The integer plan for CUDA gives the bits of stock onnxruntime on the CPU."""

import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from helpers import SmallResNet, calibrated, export, images, needs_tuned_kernels, run_stock
from qdq import Qdq, mobile_net, noise
from qonnx_core.formats.loading import load_model
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._backends.cuda import self_check
from qonnx_runtime._backends.cuda.plan import rewrite_for_cuda
from qonnx_runtime._backends.library import options_with_kernels
from qonnx_runtime._stock import CPU
from qonnx_torch import PACT, HardSwish, Rule, quantize

# Our sums of codes round as onnxruntime's do on x86 with AVX2.
pytestmark = needs_tuned_kernels


def same_bits(proto, *inputs):
    """Returns how often each of our kernels takes part."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        session = Session(proto, device="cuda")
    for actual, expected in zip(session.run(*inputs), run_stock(proto, *inputs), strict=True):
        assert len(np.unique(expected)) > 4
        np.testing.assert_array_equal(actual, expected)
    return Counter(session.kernels.values())


def stock_operators(proto):
    graph = rewrite_for_cuda(load_model(proto), options_with_kernels(), [CPU]).model.graph
    return Counter(node.op_type for node in graph if not node.domain)


def test_a_residual_net_stays_in_codes_with_the_channels_last(place):
    proto = export(calibrated(SmallResNet(), images(16)), images()).model
    kernels = same_bits(proto, images(5).numpy())
    assert (kernels["IntegerConv"], kernels["IntegerConvAdd"], kernels["IntegerMaxPool"]) == (
        2,
        1,
        1,
    )
    assert not stock_operators(proto).keys() & {"Conv", "Gemm", "Transpose", "QuantizeLinear"}


def test_a_mobile_net_of_any_size(place):
    proto, x = mobile_net(), noise(1, 3, 37, 30)
    x.flat[:3] = np.nan, np.inf, -np.inf
    kernels = same_bits(proto, x)
    assert (kernels["IntegerConv"], kernels["IntegerConvAdd"]) == (6, 1)
    assert (kernels["ImageMean"], kernels["Table"]) == (1, 0)
    assert stock_operators(proto) == {"Transpose": 1, "DequantizeLinear": 1}


def test_low_bit_codes_and_a_layer_with_a_float_result(place):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), HardSwish(), nn.Conv2d(16, 16, 3), PACT(4, 0.3), nn.Conv2d(16, 8, 1),
        nn.Softmax(1),
    )  # fmt: skip
    proto = export(calibrated(model, images()), images()).model
    # Each provider has a Softmax of its own.
    (softmax,) = (node for node in proto.graph.node if node.op_type == "Softmax")
    softmax.op_type = "Identity"
    del softmax.attribute[:]
    assert "IntegerConvToFloat" in same_bits(proto, images().numpy())


def random_step(g, x, channels, earlier):
    """One quantized operator that keeps the image's size."""
    random = g.random
    outputs, kernel = int(random.choice([5, 8, 16, 24])), int(random.choice([1, 3]))
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    other, others = earlier[random.integers(len(earlier))]
    grid = {"zero": random.choice([0, 128]), "top": random.choice([None, 127, 200])}
    match random.integers(9):
        case 0 | 1:
            y = g.layer("Conv", x, outputs, channels, kernel, kernel, pads=[kernel // 2] * 4)
            y = g.op("Relu", y) if grid["zero"] == 0 else y
            return g.quantized(y, **grid), outputs
        case 2:
            y = g.layer("Conv", x, channels, 1, 3, 3, group=channels, pads=[1] * 4)
        case 3:
            y = g.op(random.choice(["MaxPool", "AveragePool"]), x, **window)
        case 4:
            return g.quantized(g.op("Concat", x, other, axis=1), **grid), channels + others
        case 5:
            y = g.op("Mul", g.quantized(g.op("GlobalAveragePool", x)), x)
        case 6:
            y = g.op("Add", x, g.conv(other, channels, others, 1, 1))
        case 7:
            y = g.op("Transpose", x, perm=[0, 1, 3, 2])
        case _:
            y = g.op("PRelu", x, noise(channels, 1, 1) / 4)
    return g.quantized(y, **grid), channels


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(place, seed):
    g = Qdq(seed)
    values = [(g.quantized(g.input("n", 8, 7, 7)), 8)]
    for _ in range(8):
        values.append(random_step(g, *values[-1], values))
    proto, x = g.model(values[-1][0], values[1 + seed % 7][0]), noise(2, 8, 7, 7)
    actual, expected = Session(proto, device="cuda").run(x), run_stock(proto, x)
    np.testing.assert_equal(actual, expected)
    assert "Conv" not in stock_operators(proto)


@pytest.mark.parametrize("groups", [1, 3, 12])
@pytest.mark.parametrize("axes", [1, 2])
def test_groups_and_ranks(place, groups, axes):
    g, shape = Qdq(groups), (2, 12, *[11] * axes)
    x = g.quantized(g.input(*shape))
    for outputs in (12, 24):
        options = {"group": groups, "dilations": [2] * axes, "pads": [1, 2] * axes}
        x = g.conv(x, outputs, 12 // groups, *[3] * axes, **options)
    assert same_bits(g.model(x), noise(*shape))["IntegerConv"] == 2


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("op_type", ["Gemm", "MatMul"])
def test_matrix_products(place, op_type, is_quantized):
    g, shape = Qdq(), (9, 37) if op_type == "Gemm" else (2, 9, 37)
    x = g.quantized(g.input(*shape))
    y = g.layer("Gemm", x, 70, 37, transB=1) if op_type == "Gemm" else g.layer("MatMul", x, 37, 70)
    # After a MatMul, onnxruntime would make a float Gemm of both.
    y = g.quantized(y) if is_quantized else g.op("Add", y, noise(70)) if op_type == "Gemm" else y
    kernels = same_bits(g.model(y), noise(*shape))
    assert kernels["IntegerMatMul" if is_quantized else "IntegerMatMulToFloat"] == 1


POOLS = [
    ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
    ("MaxPool", {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": 1}),
    ("MaxPool", {"kernel_shape": [2, 2], "dilations": [2, 3]}),
    ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ("AveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
    ("AveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2], "ceil_mode": 1}),
    ("AveragePool", {"kernel_shape": [12, 15]}),
    ("GlobalAveragePool", {}),
]


@pytest.mark.parametrize(("op_type", "attributes"), POOLS)
def test_pooling(place, op_type, attributes):
    g = Qdq()
    x = g.conv(g.quantized(g.input(3, 4, 12, 15)), 21, 4, 1, 1)
    proto = g.model(g.quantized(g.op(op_type, x, **attributes), 0.02))
    assert same_bits(proto, noise(3, 4, 12, 15))[f"Integer{op_type}"] == 1


def test_branches_that_join_and_a_sum_that_broadcasts(place):
    g = Qdq()
    x, shift = g.quantized(g.input("n", 16, 9, 9)), g.quantized(g.input("n", 24, 1, 1))
    joined = g.quantized(g.op("Concat", g.conv(x, 8, 16, 1, 1), x, axis=1))
    y = g.quantized(g.op("Add", g.conv(joined, 24, 24, 1, 1), shift))
    y = g.quantized(g.op("Relu", g.layer("Conv", y, 8, 24, 3, 3)), zero=0)
    kernels = same_bits(g.model(y, joined), noise(2, 16, 9, 9), noise(2, 24, 1, 1))
    assert (kernels["IntegerConv"], kernels["IntegerAdd"]) == (3, 1)


def test_int8_activations_and_a_float_bias(place):
    g = Qdq()

    def signed(x):
        grid = g.scale(0.04), np.int8(-5)
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *grid), *grid)

    weights = g.op("DequantizeLinear", g.random.integers(-60, 60, (9, 8, 3, 3), np.int8), 0.002)
    proto = g.model(signed(g.op("Conv", signed(g.input(2, 8, 9, 9)), weights, noise(9))))
    assert same_bits(proto, noise(2, 8, 9, 9))["IntegerConv"] == 1


def test_three_axes(place):
    g = Qdq()
    x = g.conv(g.quantized(g.input("n", 2, 5, 6, 7)), 8, 2, 3, 3, 3, pads=[1] * 6)
    proto = g.model(g.conv(g.conv(x, 8, 8, 1, 3, 3), 4, 8, 3, 1, 1))
    assert same_bits(proto, noise(2, 2, 5, 6, 7))["IntegerConv"] == 3
    assert stock_operators(proto)["Transpose"] == 2


@pytest.mark.parametrize("groups", [2, 8])
def test_groups_over_three_axes(place, groups):
    g = Qdq()
    x = g.quantized(g.input("n", 8, 5, 6, 7))
    proto = g.model(g.conv(x, 8, 8 // groups, 3, 3, 3, group=groups, pads=[1] * 6))
    assert same_bits(proto, noise(2, 8, 5, 6, 7))["IntegerConv"] == 1


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (12, 1), (12, 12)])
def test_layers_of_quantize_dynamic(place, axes, channels, groups):
    g, shape = Qdq(), (2, channels, *[6] * axes)

    def layer(op_type, x, *sizes, **options):
        codes, scale, zero = g.dynamic_codes(x)
        sums = g.op(op_type, codes, g.random.integers(-64, 64, sizes, np.int8), zero, **options)
        return g.op("Mul", g.op("Cast", sums, to=1), g.op("Mul", scale, 0.004))

    sizes, pads = (12, channels // groups, *[3] * axes), [1] * 2 * axes
    y = layer("ConvInteger", g.input(*shape), *sizes, group=groups, pads=pads)
    proto = g.model(layer("MatMulInteger", g.op("Relu", y), 6, 9))
    kernels = same_bits(proto, noise(*shape))
    assert (kernels["DynamicCodes"], kernels["DynamicConv"], kernels["DynamicMatMul"]) == (2, 1, 1)
    assert stock_operators(proto)["Transpose"] == (2 if axes == 3 else channels > 3)


def test_a_model_that_was_quantized_without_data(place):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Linear(images().shape[-1], 9)
    )
    proto = export(quantize(model.eval(), verbose=False), images()).model
    assert same_bits(proto, images().numpy()) == {"DynamicConv": 1, "DynamicMatMul": 1}


def inverted_residual(activation):
    return nn.Sequential(
        nn.Conv2d(3, 24, 1), activation, nn.Conv2d(24, 24, 3, groups=24), activation,
        nn.Conv2d(24, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1),
    )  # fmt: skip


@pytest.mark.parametrize("activation", [nn.Hardswish(), nn.SiLU()])
def test_a_range_for_each_channel_is_part_of_the_layer(place, activation):
    model = inverted_residual(activation)
    model[0].weight.data *= torch.logspace(-1, 1, 24).view(-1, 1, 1, 1)
    proto = export(calibrated(model, images(16), min_sqnr=0), images()).model
    assert "Mul" in {node.op_type for node in proto.graph.node}
    assert same_bits(proto, images().numpy())["QuantizeCodes"] == 1
    assert not stock_operators(proto).keys() & {"Mul", "Sigmoid"}


@pytest.mark.parametrize("layer", ["0", "4"])
def test_inputs_of_sixteen_bits(place, layer):
    rules = {layer: Rule(activation_bits=16)}
    model = calibrated(inverted_residual(nn.Hardswish()), images(16), rules=rules)
    proto = export(model, images()).model
    kernels = Session(proto, device="cuda").kernels.values()
    assert sum("Conv" in kernel for kernel in kernels) == 4
    graph = rewrite_for_cuda(load_model(proto), options_with_kernels(), [CPU]).model.graph
    assert sum(node.attributes.get_int("takes_words", 0) for node in graph) == 1
    assert "QuantizeLinear" not in stock_operators(proto)
    x = images().numpy()
    expected = Session(proto, same_bits=False).run(x)
    np.testing.assert_array_equal(Session(proto, device="cuda").run(x)[0], expected[0])


@pytest.mark.parametrize("pads", [0, 1])
def test_an_input_with_an_offset(place, pads):
    model = nn.Sequential(PACT(4, 1.3, low=-0.37), nn.Conv2d(3, 8, 3, padding=pads))
    proto, x = export(calibrated(model, images()), images()).model, images().numpy()
    assert "IntegerConv" in Session(proto, device="cuda").kernels["1.Conv.ConvInteger"]
    actual = Session(proto, device="cuda").run(x)[0]
    np.testing.assert_allclose(actual, run_stock(proto, x)[0], atol=1e-6)


@pytest.mark.parametrize("bits", [4, 8])
def test_inputs_that_are_rounded_in_blocks(place, bits):
    model, x = nn.Sequential(nn.Linear(80, 70)), torch.from_numpy(noise(2, 9, 80))
    rules = {"0": Rule(mode="blockwise", weight_bits=bits)}
    proto = export(calibrated(model, x, rules=rules), x).model
    session = Session(proto, device="cuda")
    assert [*session.kernels.values()] == ["BlockLinear"]
    expected = Session(proto, same_bits=False).run(x.numpy())
    np.testing.assert_array_equal(session.run(x.numpy())[0], expected[0])


def test_a_layer_without_an_integer_kernel_is_named(place):
    g = Qdq()
    proto = g.model(
        g.quantized(g.layer("ConvTranspose", g.quantized(g.input(1, 4, 5, 5)), 4, 1, 3, 3, group=4))
    )
    with pytest.warns(UserWarning, match="no integer kernel on CUDA for v"):
        session = Session(proto, device="cuda")
    x = noise(1, 4, 5, 5)
    np.testing.assert_allclose(session.run(x)[0], run_stock(proto, x)[0], atol=0.05)


def test_a_kernel_that_differs_is_an_error_that_names_the_float_plan(place, monkeypatch):
    run, calls = self_check.run_by_name, []

    def one_wrong_code(session, feeds):
        results = run(session, feeds)
        calls.append(session)
        if len(calls) == 2:
            results["output_1"].flat[-1] ^= 1
        return results

    monkeypatch.setattr(self_check, "run_by_name", one_wrong_code)
    with pytest.raises(QonnxError, match=r"differ from the CPU's in \S+ \(IntegerConv\).*'float'"):
        Session(mobile_net(), device="cuda")
    monkeypatch.setenv("QONNX_CUDA_PLAN", "float")
    assert "IntegerConv" not in Session(mobile_net(), device="cuda").kernels.values()


def test_an_unknown_plan_is_refused():
    with pytest.raises(QonnxError, match="cuda_plan to be 'integer' or 'float'"):
        Session(mobile_net(), cuda_plan="int8")
