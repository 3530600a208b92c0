"""Products with constant matrices, in other tools' files, against stock onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from helpers import force_instruction_set, needs_tuned_kernels
from instruction_sets import X86, or_skipped
from qdq import Qdq, noise
from qonnx_runtime import Session
from qonnx_runtime._backends.cpu.rows import grouped_products, normalization
from stock_comparison import compared

pytestmark = needs_tuned_kernels
FLOAT = onnx.TensorProto.FLOAT
ROWS = [(1, 1), (1, 2), (3, 11), (0, 4)]


def batches(depth):
    return [[noise(*rows, depth)] for rows in ROWS]


def weights(g, *shape, dtype=np.int8):
    return g.random.integers(0, 128, shape).astype(dtype) - dtype(64 * (dtype == np.int8))


def dynamic_layer(g, quantized, depth, width, dtype=np.int8):
    """As `quantize_dynamic` writes it."""
    codes, scale, zero = quantized
    w_zero = weights(g, width, dtype=dtype) // dtype(1 if dtype == np.uint8 else 99)
    sums = g.op("MatMulInteger", codes, weights(g, depth, width, dtype=dtype), zero, w_zero)
    y = g.op("Mul", g.op("Cast", sums, to=FLOAT), g.op("Mul", scale, g.scale(0.01, width)))
    return g.op("Add", y, noise(width))


@pytest.mark.parametrize("name", or_skipped(X86))
def test_a_static_block_with_a_shortcut(name, monkeypatch):
    force_instruction_set(name, monkeypatch)
    g = Qdq()
    x = g.input("b", "n", 40)
    hidden = g.op("Relu", g.op("Add", g.layer("MatMul", g.quantized(x), 40, 70), noise(70)))
    y = g.layer("MatMul", g.quantized(g.op("Mul", hidden, noise(70)), top=200), 70, 40)
    kernels = compared(g.model(g.op("Add", x, y)), batches(40), threads=2)
    assert kernels == {"LinearToCodes": 1, "Linear": 1}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("widths", [(33,), (64, 20, 20)])
def test_dynamic_projections_share_a_node(widths, dtype):
    g = Qdq()
    quantized = g.dynamic_codes(g.input("b", "n", 50))
    proto = g.model(*(dynamic_layer(g, quantized, 50, width, dtype) for width in widths))
    assert compared(proto, batches(50)[:3]) == {"Linear": 1}


@pytest.mark.parametrize("to_codes", [False, True])
@pytest.mark.parametrize("op_type", ["Gemm", "MatMul"])
def test_a_classifier(op_type, to_codes):
    g, options = Qdq(), {"transB": 1} if op_type == "Gemm" else {}
    y = g.layer(op_type, g.quantized(g.input("n", 90)), 90, 90, **options)
    proto = g.model(g.quantized(y) if to_codes else y)
    kernels = compared(proto, [[noise(rows, 90)] for rows in (1, 200)])
    assert kernels == {"LinearToCodes" if to_codes else "Linear": 1}


def test_sums_as_a_result():
    g = Qdq()
    x = g.op("QuantizeLinear", g.input("b", "n", 21), 0.03, np.uint8(7))
    proto = g.model(g.op("MatMulInteger", x, weights(g, 21, 5)), dtype=np.int32)
    assert compared(proto, batches(21)) == {"LinearToSums": 1}


@pytest.mark.parametrize("shape", [("b", 1, 24), (24,), (1, "n", 24), ("b", "m", 24)])
def test_a_term_that_may_broadcast_is_no_residual(shape):
    g = Qdq()
    y = g.layer("MatMul", g.quantized(g.input("b", "n", 16)), 16, 24)
    proto = g.model(g.op("Add", y, g.input(*shape)))
    term = noise(*({"b": 3, "n": 5, "m": 1}.get(size, size) for size in shape))
    assert compared(proto, [[noise(3, 5, 16), term]]) == {"Linear": 1}


def test_sizes_of_one_name_that_differ_still_broadcast():
    g = Qdq()
    y = g.layer("MatMul", g.quantized(g.input("b", "n", 16)), 16, 24)
    proto = g.model(g.op("Add", y, g.input("b", "n", 24)))
    terms = [(1, 5, 24), (3, 1, 24), (1, 1, 24), (3, 5, 24)]
    calls = [
        [noise(*rows, 16), noise(*term)] for term in terms for rows in ((3, 5), (1, 5), (3, 1))
    ]
    assert compared(proto, calls) == {"Linear": 1}


def test_a_result_that_others_read_is_kept():
    g = Qdq()
    y = g.layer("MatMul", g.quantized(g.input("b", "n", 16)), 16, 24)
    proto = g.model(g.quantized(g.op("Add", y, noise(24))), y, g.op("Add", y, y))
    assert compared(proto, batches(16)) == {"Linear": 1, "Formula": 1}


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_layer_norm_after_a_shortcut_keeps_its_bits(has_bias):
    g = Qdq()
    x = g.input("b", "n", 43)
    y = g.op("Sin", x) if has_bias else g.layer("MatMul", g.quantized(x), 43, 43)
    y = g.op("Add", g.op("Add", y, noise(43, seed=2)) if has_bias else y, x)
    y = g.op("LayerNormalization", y, noise(43), noise(43, seed=1))
    kernels = compared(g.model(y, g.quantized(y)), [*batches(43)[:3], [noise(2, 500, 43)]], 2)
    assert kernels["Normalize"] == normalization._sums_as_we_do()


def test_a_step_in_a_branch_stays_there():
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (uint8[n, 2] x, bool c) => (float[n, 2] y)
        <int8[2, 2] w = {1, -2, 3, 4}, float[2] a = {0.3, 0.7}> {
            sums = MatMulInteger(x, w)
            floats = Cast<to = 1>(sums)
            y = If(c) <then_branch = t () => (float[n, 2] p) { p = Mul(floats, a) },
                       else_branch = e () => (float[n, 2] q) { q = Cast<to = 1>(x) }>
        }""")
    x = np.arange(12, dtype=np.uint8).reshape(6, 2)
    assert compared(proto, [[x, np.array(c)] for c in (True, False)]) == {"Linear": 1}


def dequantized(g, dtype, depth, width, group):
    """The Sum keeps onnxruntime from quantizing the input too, as in our own files."""
    info, shape = ml_dtypes.iinfo(dtype), (-(-depth // group), width) if group else (width,)
    codes, zero = (
        g.random.integers(info.min, info.max + 1, size).astype(dtype)
        for size in ((depth, width), shape)
    )
    layout = {"axis": 0, "block_size": group} if group else {"axis": 1}
    return g.op("Sum", g.op("DequantizeLinear", codes, g.scale(0.01, *shape), zero, **layout))


@pytest.mark.parametrize("same_bits", [True, False])
@pytest.mark.parametrize(
    ("dtype", "group", "threads"),
    [(ml_dtypes.int4, 32, 1), (ml_dtypes.uint4, 128, 2), (np.int8, 16, 2), (np.uint8, 0, 1)],
)
def test_weights_in_groups_stay_packed(dtype, group, threads, same_bits):
    g = Qdq()
    x = g.input("b", "n", 300)
    hidden = g.op("Add", g.op("MatMul", x, dequantized(g, dtype, 300, 172, group)), noise(172))
    y = g.op("MatMul", g.op("Relu", hidden), dequantized(g, dtype, 172, 300, group))
    kernels = compared(g.model(g.op("Add", y, x)), batches(300), threads, same_bits)
    is_known = not same_bits or grouped_products._sums_as_we_do(threads, 0)
    assert kernels["GroupedLinear"] == 2 * is_known


@pytest.mark.parametrize("same_bits", [True, False])
@pytest.mark.parametrize(
    ("width", "options", "keeps_bits"),
    [(202, {}, True), (64, {}, False), *((n, {"transB": 1}, n < 202) for n in (200, 201, 202))],
)
def test_a_gemm_whose_order_is_unknown_needs_the_option(width, options, keeps_bits, same_bits):
    g = Qdq()
    codes = weights(g, width, 400) if options else weights(g, 400, width)
    matrix = g.op("Sum", g.op("DequantizeLinear", codes, 0.01))
    proto = g.model(g.op("Gemm", g.input("n", 400), matrix, noise(width), **options))
    kernels = compared(
        proto,
        [[noise(rows, 400, seed=i)] for i, rows in enumerate([1] * 9 + [300])],
        same_bits=same_bits,
    )
    is_known = keeps_bits and grouped_products._sums_as_we_do(1, len(options))
    assert kernels["GroupedLinear"] == (is_known or not same_bits)


def test_this_onnxruntime_sums_in_the_order_that_we_know():
    """If this fails, the default stays right, but is slower."""
    assert normalization._sums_as_we_do()
    assert all(grouped_products._sums_as_we_do(1, transposed) for transposed in (0, 1))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_step_passes_on_what_is_not_finite(value):
    g, x = Qdq(), noise(1, 64)
    proto = g.model(g.op("MatMul", g.input("n", 64), dequantized(g, np.int8, 64, 9, 32)))
    x[0, 40] = value
    assert not np.isfinite(Session(proto, same_bits=False).run(x)[0]).any()
