"""`Session` on other tools' files: the kernels that it picks, and stock onnxruntime's bits."""

import dataclasses
import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from helpers import (
    force_instruction_set,
    needs_tuned_kernels,
    optimized_operators,
    run_stock,
)
from instruction_sets import EVERY, or_skipped
from kernel_cases.case import SPECIAL
from qdq import Qdq, adain, mobile_net, noise, silu, span_gate
from qonnx_core.graph.traits import ONNX_TRAITS, Trait
from qonnx_runtime import Session
from qonnx_runtime._backends.cpu import plan
from qonnx_runtime._backends.fusions import arithmetic
from qonnx_runtime._backends.layers.codes import CodeGrid


def kernels_with_the_same_bits(proto, *calls):
    session = Session(proto)
    for inputs in calls:
        for ours, stock in zip(session.run(*inputs), run_stock(proto, *inputs), strict=True):
            assert len(np.unique(stock)) > min(4, stock.size - 1) or stock.size < 9
            assert (ours.shape, ours.tobytes()) == (stock.shape, stock.tobytes())
    return Counter(session.kernels.values())


def gelu_by_parts(g, x):
    erf = g.quantized(g.op("Erf", g.quantized(g.op("Div", x, 2**0.5))), 0.01)
    return g.op("Mul", g.op("Mul", x, g.quantized(g.op("Add", erf, 1), 0.01, 0)), 0.5)


CHAINS = {
    **{
        name: lambda g, x, name=name: g.op(name, x)
        for name in ("HardSwish", "Gelu", "Tanh", "Sigmoid")
    },
    "SiLU": lambda g, x: g.op("Mul", x, g.op("Sigmoid", x)),
    "SiLU with pairs inside": lambda g, x: g.op("Neg", silu(g, x)),
    "GELU with pairs inside": gelu_by_parts,
    "requantization": lambda g, x: g.op("Abs", g.quantized(g.op("Neg", x), 0.3, top=140)),
    "a choice": lambda g, x: g.op("Where", g.op("Less", x, 1), g.op("Floor", x), x),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_pointwise_chain_is_one_table(name):
    g = Qdq()
    proto = g.model(g.quantized(CHAINS[name](g, g.quantized(g.input("n"))), 0.03))
    assert kernels_with_the_same_bits(proto, [noise(9001)], [noise(3)]) == {"Table": 1}


def test_a_hard_swish_from_codes_to_floats():
    g = Qdq()
    x = g.quantized(g.input("n"))
    proto = g.model(g.op("Div", g.op("Mul", x, g.op("Clip", g.op("Add", x, 3), 0, 6)), 6))
    assert kernels_with_the_same_bits(proto, [noise(9001)]) == {"Formula": 1}


def test_a_chain_whose_codes_depend_on_their_place_is_left_alone(monkeypatch):
    monkeypatch.setitem(ONNX_TRAITS, "Softmax", Trait.POINTWISE)
    g = Qdq()
    proto = g.model(g.quantized(g.op("Neg", g.op("Softmax", g.quantized(g.input("n")))), 1e-4))
    assert "Table" not in kernels_with_the_same_bits(proto, [noise(500)])


@pytest.mark.parametrize("name", or_skipped(EVERY))
def test_a_mobile_net_at_any_size(name, monkeypatch):
    force_instruction_set(name, monkeypatch)
    calls = [[noise(*shape)] for shape in ((1, 3, 64, 61), (3, 3, 17, 40), (1, 3, 1, 1))]
    kernels = kernels_with_the_same_bits(mobile_net(), *calls)
    if name.startswith("avx"):
        assert kernels == {
            "IntegerBlockFromFloat": 1,
            "IntegerBlock": 2,
            "IntegerConv": 3,
            "ImageMean": 1,
            "IntegerMul": 1,
            "IntegerAddMul": 1,
        }


@needs_tuned_kernels
def test_the_kernels_really_run_and_add_no_transpose(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = Session(mobile_net(), session_options=options)
    session.run(noise(1, 3, 32, 32))
    events = json.loads(Path(session.end_profiling()).read_text())
    ran = Counter(e["args"]["op_name"] for e in events if e["name"].endswith("_kernel_time"))
    assert Counter(session.kernels.values()) < ran
    assert not [name for name in ran if name.startswith("QLinear")]
    assert ran["Transpose"] < optimized_operators(mobile_net())["Transpose"]


@needs_tuned_kernels
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("form", ["adain", "shift first", "gate"])
def test_broadcasts_round_every_tie_as_stock_does(form, seed):
    g = Qdq(seed)
    a, b, c = (g.quantized(g.input(*[None] * 3)) for _ in range(3))
    if form == "shift first":
        y = g.quantized(g.op("Add", c, g.quantized(g.op("Mul", a, b), 0.1)), 0.1)
    else:
        y = adain(g, a, b, c) if form == "adain" else span_gate(g, a, b)
    whole, rows, columns = (2, 400, 300), (2, 400, 1), (2, 1, 300)
    layouts = [
        (whole,) * 3,
        (whole, rows, rows),
        (whole, columns, columns),
        (rows, columns, rows),
        (rows, rows, columns),
    ]
    calls = [[noise(*shape, seed=i) for i, shape in enumerate(shapes)] for shapes in layouts]
    kernel = "IntegerAddMul" if form == "gate" else "IntegerMulAdd"
    assert kernels_with_the_same_bits(g.model(y), *calls) == {kernel: 1}


@needs_tuned_kernels
def test_a_sum_that_this_onnxruntime_rounds_otherwise_is_left_alone(monkeypatch):
    read = CodeGrid.attributes
    monkeypatch.setattr(arithmetic, "_rounds_as_we_do", arithmetic._rounds_as_we_do.__wrapped__)
    monkeypatch.setattr(CodeGrid, "attributes", lambda *a: read(*a) | {"add_y_zero": 0})
    g = Qdq()
    proto = g.model(g.quantized(g.op("Add", g.quantized(g.input(99)), g.quantized(g.input(99)))))
    assert not kernels_with_the_same_bits(proto, [noise(99), noise(99, seed=1)])


@needs_tuned_kernels
@pytest.mark.parametrize(("zero", "expected"), [(128, {"IntegerConv": 1}), (127, {}), (129, {})])
def test_on_arm_convolutions_with_wide_weights_stay(zero, expected, monkeypatch):
    on_arm = dataclasses.replace(plan.cpu_support(), instruction_set="neondot")
    monkeypatch.setattr(plan, "cpu_support", lambda: on_arm)
    g = Qdq()
    codes = np.arange(256, dtype=np.uint8).reshape(16, 16, 1, 1)
    weights = g.op("DequantizeLinear", codes, 0.002, np.uint8(zero))
    y = g.quantized(g.op("Conv", g.quantized(g.input(1, 16, 9, 32)), weights))
    proto = g.model(g.quantized(g.layer("MatMul", y, 32, 32)))
    assert kernels_with_the_same_bits(proto, [noise(1, 16, 9, 32)]) == expected | {
        "LinearToCodes": 1
    }


@needs_tuned_kernels
def test_a_tensor_that_others_read_is_not_merged_away():
    g = Qdq()
    y = g.conv(g.quantized(g.input(1, 8, 9, 9)), 8, 8, 1, 1)
    proto = g.model(silu(g, y), g.op("Neg", y))
    assert kernels_with_the_same_bits(proto, [noise(1, 8, 9, 9)]) == {"IntegerConv": 1, "Table": 1}


@needs_tuned_kernels
@pytest.mark.parametrize(
    ("shape", "attributes", "count"),
    [
        ((6, 1, 3, 3), {"group": 6, "auto_pad": "SAME_UPPER", "strides": [2, 2]}, 1),
        ((6, 1, 4, 2), {"group": 6, "auto_pad": "SAME_LOWER"}, 1),
        ((9, 6, 1, 1), {"auto_pad": "SAME_UPPER", "strides": [4, 4]}, 0),
        ((9, 6, 3, 4), {"auto_pad": "SAME_LOWER", "strides": [3, 4]}, 1),
        ((9, 6, 2, 3), {"auto_pad": "VALID", "strides": [2, 1]}, 1),
        ((6, 1, 3, 3), {"group": 6, "dilations": [2, 3], "pads": [0, 1, 4, 2]}, 1),
        ((6, 1, 9), {"group": 6, "pads": [8, 0]}, 1),
        ((7, 6, 3), {"dilations": [2]}, 1),
        ((12, 1, 3, 3), {"group": 6}, 1),
        ((6, 3, 3, 3), {"group": 2}, 1),
        ((4, 6, 2, 2, 2), {}, 1),
    ],
)
def test_convolutions(shape, attributes, count):
    g, axes = Qdq(), len(shape) - 2
    proto = g.model(g.conv(g.quantized(g.input("n", 6, *"hwd"[:axes])), *shape, **attributes))
    calls = [[noise(2, 6, *sizes[:axes])] for sizes in ((12, 15, 4), (13, 20, 3), (11, 14, 2))]
    kernels = kernels_with_the_same_bits(proto, *calls)
    assert kernels["IntegerConv"] + kernels["IntegerBlockFromFloat"] == count


@needs_tuned_kernels
@pytest.mark.parametrize("zero", [np.uint8(128), np.uint8(9)])
@pytest.mark.parametrize("bias", [np.float32(0.3), noise(7, 1, 1), noise(7)])
def test_a_convolution_with_a_float_result(zero, bias):
    g = Qdq()
    x = g.op("QuantizeLinear", g.input("n", 5, 7, 7), 0.03, np.uint8(90))
    weights = g.random.integers(0, 256, (7, 5, 3, 3), np.uint8)
    sums = g.op("Cast", g.op("ConvInteger", x, weights, np.uint8(90), zero, pads=[1] * 4), to=1)
    proto = g.model(g.op("Add", bias, g.op("Mul", sums, g.scale(1e-4, 7, 1, 1))))
    assert kernels_with_the_same_bits(proto, [noise(2, 5, 7, 7)]) == {"IntegerConvToFloat": 1}


@needs_tuned_kernels
@pytest.mark.parametrize("top", [None, 180])
@pytest.mark.parametrize(("shape", "count"), [((37,), 1), ((1, 37), 1), ((5, 1), 0), ((5, 37), 0)])
def test_a_factor_for_each_feature_goes_into_the_quantizer(shape, count, top):
    g, x = Qdq(), noise(900, 5, 37)
    x.flat[: len(SPECIAL)] = SPECIAL
    proto = g.model(g.quantized(g.op("Mul", g.input("n", 5, 37), noise(*shape)), top=top))
    kernels = kernels_with_the_same_bits(proto, [x])
    assert kernels == {"ScaledCodes": 1} if count else "ScaledCodes" not in kernels


@needs_tuned_kernels
@pytest.mark.parametrize(("fill", "count"), [(0, 1), (0.5, 0)])
def test_attention_whose_rows_are_masked_whole(fill, count):
    g, x = Qdq(), noise(9, 21)
    x[::4] = -np.inf
    p = g.op("Softmax", g.input("n", 21))
    proto = g.model(g.op("Where", g.op("IsNaN", p), fill, p))
    assert kernels_with_the_same_bits(proto, [x])["NanToZero"] == count


def test_float16_goes_straight_through_the_float_kernels():
    g = Qdq()
    x = g.op("Cast", g.input("n", dtype=np.float16), to=onnx.TensorProto.FLOAT)
    y = g.op("Div", g.op("Clip", g.op("Add", x, 3), 0, 6), 6)
    proto = g.model(g.op("Cast", y, to=onnx.TensorProto.FLOAT16), dtype=np.float16)
    assert kernels_with_the_same_bits(proto, [noise(5000).astype("f2")]) == {"HardSigmoid": 1}
