"""The float steps between integer layers, and other tools' forms, against stock onnxruntime."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from helpers import needs_tuned_kernels, run_as_written
from kernel_cases.case import SPECIAL
from qdq import Qdq, noise
from qonnx_runtime import Session
from qonnx_runtime._backends.cpu.plan import rewrite_for_cpu
from stock_comparison import compared

pytestmark = needs_tuned_kernels
SIZES = [(1, 12, 9, 11), (3, 12, 20, 7)]
CALLS = [[noise(*size)] for size in SIZES]
PADDED = {"pads": [1] * 4}


def operators(model, same_bits=False):
    rewritten = rewrite_for_cpu(ir.from_proto(model), ort.SessionOptions(), same_bits=same_bits)
    return [node.op_type for node in rewritten.model.graph]


def assert_as_written(model, calls=CALLS, step=0.05):
    """A last bit can move a code on a threshold, and so a few results by a step or two."""
    session = Session(model, same_bits=False)
    for (x,) in calls:
        ours, wanted = session.run(x)[0], run_as_written(model, x)[0]
        assert len(np.unique(wanted)) > 20
        np.testing.assert_allclose(ours, wanted, 0, 3 * step)
        assert (abs(ours - wanted) > 1e-4).mean() < 0.02
    return operators(model)


def image(g):
    return g.quantized(g.input("n", 12, "h", "w"))


def numbers(g, *shape):
    return np.float32(g.random.uniform(0.5, 1.5, shape))


def layer(g, x, *shape, op_type="Conv", **attributes):
    """With a float bias, as NNCF writes it."""
    codes, zeros = g.random.integers(-64, 65, shape, np.int8), np.zeros(shape[0], np.int8)
    scale = g.scale(1 / 64 / np.sqrt(codes[0].size), shape[0])
    weights = g.op("DequantizeLinear", codes, scale, zeros, axis=0)
    return g.op(op_type, x, weights, numbers(g, shape[0]) - 1, **attributes)


def drawn_steps(g, values, count):
    for _ in range(count):
        x, other = (values[index] for index in g.random.integers(-min(3, len(values)), 0, 2))
        constant = numbers(g, *[(), (1,), (12, 1, 1), (1, 1, 1, 1)][g.random.integers(4)])
        op_type = g.random.choice(["Add", "Sub", "Mul", "Div"])
        values.append(
            [
                lambda x, *_: g.op("Relu", x),
                lambda x, *_: g.op("LeakyRelu", x, alpha=0.3),
                lambda x, *_: g.op("Clip", x, -1.5, "" if g.random.integers(2) else 2),
                lambda x, *_: g.quantized(x),
                lambda x, y, *_: g.op(g.random.choice(["Add", "Sub", "Mul"]), x, y),
                lambda x, _, c, op_type: g.op(op_type, x, c),
                lambda x, _, c, op_type: g.op(op_type.replace("Div", "Sub"), c, x),
            ][g.random.integers(7)](x, other, constant, op_type)
        )
    return g.op("Sub", g.op("Mul", values[-1], values[-2]), values[0])


@pytest.mark.parametrize("seed", range(12))
def test_drawn_steps_between_layers_keep_the_bits(seed):
    g = Qdq(seed)
    x = image(g)
    y = drawn_steps(g, [g.conv(x, 12, 12, 1, 1), g.conv(x, 12, 12, 3, 3, **PADDED)], 3 + 2 * seed)
    model = g.model(g.op("Add", g.conv(g.quantized(y), 12, 12, 1, 1), y))
    assert {"Formula", "FormulaToCodes"} & compared(model, CALLS, 1 + seed % 2).keys()


@pytest.mark.parametrize("step", [["Relu"], ["Clip", 0, 6], ["Clip", "", 1], ["LeakyRelu"]])
def test_nan_infinity_and_signed_zeros(step):
    g = Qdq()
    x = g.input(5, 40)
    model = g.model(g.op(step[0], g.op("Mul", x, 0.5), *step[1:]), g.quantized(x))
    assert compared(model, [[np.resize(SPECIAL, (5, 40))]])["Formula"]


def test_onnxs_hard_sigmoid_keeps_its_own_slope():
    g = Qdq()
    y = g.op("Mul", g.op("HardSigmoid", layer(g, image(g), 12, 12, 1, 1), alpha=0.3), 5)
    assert_as_written(g.model(g.quantized(y)))


@pytest.mark.parametrize("op_type", ["Gelu", "Sigmoid", "HardSigmoid", "HardSwish"])
def test_curves(op_type):
    g = Qdq()
    x = g.op("Mul", image(g), numbers(g, 12, 1, 1))
    model = g.model(g.op("Mul", x, g.op(op_type, x)))
    assert compared(model, CALLS, same_bits=False) == {"Formula": 1}


@pytest.mark.parametrize("groups", [1, 3, 12])
def test_group_norm_keeps_the_channels_last(groups):
    g = Qdq()
    x = g.conv(image(g), 12, 12, 1, 1)
    y = g.op("Reshape", x, np.int64([0, groups, -1]))
    y = g.op("InstanceNormalization", y, numbers(g, groups), numbers(g, groups))
    y = g.op("Mul", g.op("Reshape", y, g.op("Shape", x)), numbers(g, 12, 1, 1))
    found = assert_as_written(g.model(g.conv(g.quantized(y), 12, 12, 1, 1)))
    assert "Transpose" not in found[found.index("GroupMoments") : found.index("FormulaToCodes")]


@pytest.mark.parametrize("op_type", ["ReduceL2", "ReduceSum"])
def test_batch_norm_and_a_sum_over_pixels(op_type):
    g = Qdq()
    x = g.conv(image(g), 12, 12, 1, 1)
    y = g.op("BatchNormalization", x, *(numbers(g, 12) for _ in range(4)))
    y = g.op("Add", y, g.op("Mul", g.op(op_type, x, np.int64([-1, 2])), 0.01))
    found = assert_as_written(g.model(g.conv(g.quantized(y), 12, 12, 1, 1)))
    assert "ReduceAxes" in found
    assert "BatchNormalization" not in found


def test_batch_norm_joins_the_linear_layer_before_it():
    g = Qdq()
    x = g.quantized(g.input("n", "length", 24))
    rows = g.op("Flatten", g.layer("MatMul", x, 24, 24), axis=2)
    rows = g.op("BatchNormalization", rows, *(numbers(g, 24) for _ in range(4)))
    model = g.model(g.op("Reshape", rows, g.op("Shape", x)))
    assert operators(model) == ["QuantizeLinear", "Linear"]
    compared(model, [[noise(2, 7, 24)]], same_bits=False)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("activation", ["Relu", "HardSwish", "LeakyRelu"])
@pytest.mark.parametrize("spread", [0, 40])
def test_a_range_for_each_channel_before_a_depthwise_layer(dtype, activation, spread):
    g = Qdq()
    y = g.op(activation, layer(g, image(g), 12, 12, 1, 1))
    zeros = np.iinfo(dtype).min + 60 * (activation != "Relu") + g.random.integers(0, spread + 1, 12)
    grid = numbers(g, 12) / 40, zeros.astype(dtype)
    y = g.op("DequantizeLinear", g.op("QuantizeLinear", y, *grid), *grid)
    y = layer(g, y, 12, 1, 3, 3, group=12, pads=[1, 0, 2, 1], strides=[2, 1])
    found = assert_as_written(g.model(g.quantized(y)))
    assert not {"Conv", "FusedConv"} & set(found)
    assert ("PadPixels" in found) == bool(spread)


def test_layers_after_a_concat_and_a_pool_with_no_quantizer_of_their_own():
    g = Qdq()
    x = image(g)
    y = g.op("Concat", x, g.like(x, layer(g, x, 12, 12, 1, 1)), axis=1)
    y = layer(g, g.op("MaxPool", y, kernel_shape=[2, 2]), 12, 24, 1, 1)
    y = g.op("Relu", g.op("Add", y, layer(g, x, 12, 12, 2, 2)))
    assert not {"Conv", "FusedConv", "MaxPool"} & set(assert_as_written(g.model(y)))


def test_a_concat_of_two_grids_stays_in_float():
    g = Qdq()
    x = image(g)
    y = layer(g, g.op("Concat", x, g.conv(x, 12, 12, 1, 1), axis=1), 12, 24, 1, 1)
    assert "Conv" in assert_as_written(g.model(y))


def test_a_gemm_with_a_float_bias_and_a_softmax_of_codes():
    g = Qdq()
    x = g.op("Reshape", g.quantized(g.input(2, 9, 24)), np.int64([18, 24]))
    y = g.op("Relu", layer(g, x, 40, 24, op_type="Gemm", transB=1))
    y = g.quantized(g.op("Reshape", y, np.int64([2, 9, 40])))
    y = g.op("QuantizeLinear", g.op("Softmax", y), 1 / 256, np.uint8(0))
    model = g.model(g.op("DequantizeLinear", y, 1 / 256, np.uint8(0)))
    found = assert_as_written(model, [[noise(2, 9, 24)]], 1 / 256)
    assert {"Linear", "LinearToCodes"} & set(found)
    assert "QLinearSoftmax" not in found


@pytest.mark.parametrize(
    ("pads", "fill", "is_joined"),
    [
        ([0, 0, 0, 1, 0, 0, 2, 1], 0, True),
        ([0, 0, 1, 1] * 2, 1, False),
        ([0, 0, -1, 1] * 2, 0, False),
    ],
)
@pytest.mark.parametrize("is_first", [False, True])
def test_a_pad_joins_its_convolution(pads, fill, is_joined, is_first):
    g = Qdq()
    x = g.input("n", 12, "h", "w") if is_first else g.conv(image(g), 12, 12, 1, 1)
    y = g.op("Pad", x, np.int64(pads), fill)
    y = g.quantized(y) if is_first else g.like(x, y)
    model = g.model(g.conv(y, 12, 12, 3, 3, strides=[2, 2], pads=[0, 1, 0, 0]))
    compared(model, CALLS)
    assert ("Pad" not in operators(model, same_bits=True)) == is_joined


@pytest.mark.parametrize("same_bits", [True, False])
def test_layers_of_quantize_dynamic_keep_the_channels_last(same_bits):
    g = Qdq()
    y = g.input("n", 12, "h", "w")
    for activation in (["Clip", 0, 6], ["Relu"], ["Identity"]):
        codes, scale, zero = g.dynamic_codes(g.op("Pad", y, np.int64([0, 0, 1, 1] * 2)))
        weights = g.random.integers(-64, 64, (12, 12, 3, 3), np.int8)
        y = g.op("Cast", g.op("ConvInteger", codes, weights, zero), to=1)
        y = g.op(activation[0], g.op("Mul", y, g.op("Mul", scale, 0.004)), *activation[1:])
    kernels = compared(model := g.model(y), CALLS, same_bits=same_bits)
    assert kernels == {"DynamicConv": 3} | ({} if same_bits else {"DynamicCodes": 3})
    graph = rewrite_for_cpu(
        ir.from_proto(model), ort.SessionOptions(), same_bits=same_bits
    ).model.graph
    layers = [node.attributes for node in graph if node.op_type == "DynamicConv"]
    assert [each.get_int("channels_first") for each in layers] == [1, 0, 0]
    assert not {"Pad", "Transpose"} & {node.op_type for node in graph}


@pytest.mark.parametrize("images", [2, "n"])
def test_attention_in_masked_windows(images):
    g = Qdq()
    x = g.op("Reshape", g.input(images, 4, 3, 9, 8), np.int64([-1, 3, 9, 8]))
    q, k, v = (g.op(function, x) for function in ("Sin", "Cos", "Tanh"))
    scores = g.op(
        "Add", g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2])), noise(1, 3, 9, 9)
    )
    scores = g.op("Reshape", scores, np.int64([-1, 4, 3, 9, 9]))
    scores = g.op("Add", scores, np.float32(-100) * (noise(1, 4, 1, 9, 9) > 1))
    p = g.op("Softmax", g.op("Reshape", scores, np.int64([-1, 3, 9, 9])))
    calls = [[noise(2, 4, 3, 9, 8)]]
    kernels = compared(g.model(g.op("MatMul", p, v)), calls, same_bits=False)
    assert kernels["Attention"]


def test_a_shuffle_of_fixed_size():
    g = Qdq()
    x = g.conv(g.quantized(g.input(1, 12, 9, 11)), 12, 12, 1, 1)
    y = g.like(x, g.op("Reshape", x, np.int64([1, 3, 4, 9, 11])))
    y = g.like(x, g.op("Transpose", y, perm=[0, 2, 1, 3, 4]))
    y = g.like(x, g.op("Reshape", y, np.int64([1, 12, 9, 11])))
    assert compared(g.model(g.conv(y, 12, 12, 1, 1)), CALLS[:1])["GatherChannels"]


def test_a_global_pool_with_a_float_result():
    g = Qdq()
    model = g.model(g.op("GlobalAveragePool", g.conv(image(g), 12, 12, 1, 1)))
    assert compared(model, CALLS, same_bits=False)["ImageMean"]
    assert not compared(model, CALLS)["ImageMean"]
