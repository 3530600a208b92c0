"""Less usual forms of the operators that we match: each runs right, or stays with onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from drawn_graphs import move_to_constant_nodes
from helpers import needs_tuned_kernels, run_stock
from qdq import Qdq, noise
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._backends.matching.forms import matches
from stock_comparison import compared

pytestmark = needs_tuned_kernels


def convolved(g):
    return g.conv(g.quantized(g.input("n", 3, "h", "w")), 8, 3, 1, 1)


@pytest.mark.parametrize(
    ("op_type", "attributes", "domain", "is_understood"),
    [
        ("Gemm", {"transB": 1, "alpha": 1.0}, "", True),
        ("Gemm", {"alpha": 2.0}, "", False),
        ("Gemm", {"of_a_later_opset": 0}, "", False),
        ("Gemm", {}, "another.domain", False),
        ("Clip", {"min": 0.0}, "", False),
        ("Resize", {"axes": [2, 3]}, "", False),
        ("FusedGemm", {"activation": "Tanh"}, "com.microsoft", False),
    ],
)
def test_a_node_matches_in_known_forms_alone(op_type, attributes, domain, is_understood):
    assert matches(ir.node(op_type, [], attributes, domain=domain), op_type) == is_understood


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER"},
        {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER", "strides": [2, 3]},
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "strides": [2, 3], "auto_pad": "VALID"},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["Max", "Average"])
def test_a_pool_on_images_up_to_the_size_of_its_kernel(kind, window, device, place):
    """Some of the results have no pixels."""
    g = Qdq()
    pooled = g.op(f"{kind}Pool", x := convolved(g), **window)
    proto = g.model(g.like(x, pooled) if kind == "Max" else g.quantized(pooled))
    session = Session(proto, device=device)
    assert f"Integer{kind}Pool" in session.kernels.values()
    for height, width in np.ndindex(4, 4):
        x = noise(2, 3, 1 + height, 1 + width)
        np.testing.assert_array_equal(session.run(x)[0], run_stock(proto, x)[0], strict=True)


@pytest.mark.parametrize(
    ("dtype", "count"), [(ml_dtypes.float8_e4m3fn, 0), (ml_dtypes.float8_e5m2, 0), (np.int16, 1)]
)
def test_a_gain_that_is_stored_as_codes(dtype, count):
    g = Qdq()
    gain = g.op("DequantizeLinear", np.linspace(-3, 3, 8).reshape(8, 1, 1).astype(dtype), 0.7)
    proto = g.model(g.quantized(g.op("Mul", convolved(g), gain)))
    assert compared(proto, [[noise(2, 3, 5, 5)]])["GatherChannels"] == count


def test_a_step_in_a_branch_is_not_taken_into_a_kernel_outside():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (uint8[1, 1, 4, 4] x, bool scales) => (float[1, 2, 4, 4] y)
    <int8[2, 1, 1, 1] w = {3, -5}, float factor = {0.25}> {
        sums = ConvInteger (x, w)
        real = Cast <to = 1> (sums)
        y = If (scales) <
            then_branch = t () => (float[1, 2, 4, 4] a) { a = Mul (real, factor) },
            else_branch = e () => (float[1, 2, 4, 4] b) {
                b = RandomUniform <shape = [1, 2, 4, 4], seed = 1.0> ()
            }
        >
    }""")
    x = np.arange(16, dtype=np.uint8).reshape(1, 1, 4, 4)
    assert compared(proto, [[x, np.array(True)]]) == {"IntegerConvToFloat": 1}


def test_zero_points_for_each_channel_that_come_as_an_input(place):
    g = Qdq()
    x, weights = g.input(3, 3, dtype=np.uint8), np.int8([[1, 2, 3], [-4, 5, 6], [7, 8, -9]])
    sums = g.op("MatMulInteger", x, weights, "", g.input(3, dtype=np.int8))
    proto = g.model(g.op("Cast", sums, to=onnx.TensorProto.FLOAT))
    inputs = np.arange(9, dtype=np.uint8).reshape(3, 3), np.int8([1, 2, 3])
    session = Session(proto, device="cuda")
    np.testing.assert_array_equal(session.run(*inputs), run_stock(proto, *inputs))


@pytest.mark.parametrize("rubbish", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("queries", [1, 9])
def test_only_a_where_hides_the_scores_of_a_key(queries, rubbish):
    """The bias of -inf does not, so the second image is NaN throughout, as in onnxruntime."""
    g = Qdq()
    q, k, v = (g.input(2, 1, length, 8) for length in "nmm")
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    biased = g.op("Add", scores, np.float32([0, 0, 0, 0, -np.inf]))
    masked = g.op("Where", g.input(2, 1, 1, "m", dtype=bool), biased, -np.inf)
    proto = g.model(g.op("MatMul", g.op("Softmax", masked, axis=-1), v))
    keys, shown = noise(2, 1, 5, 8, seed=1), np.ones((2, 1, 1, 5), bool)
    keys[:, :, 4], shown[0, ..., 4] = rubbish, False
    inputs = 2 + abs(noise(2, 1, queries, 8)), keys, noise(2, 1, 5, 8, seed=2), shown
    session, (stock,) = Session(proto, same_bits=False), run_stock(proto, *inputs)
    assert list(session.kernels.values()) == ["Attention"]
    assert np.isfinite(stock[0]).all()
    np.testing.assert_allclose(session.run(*inputs)[0], stock, atol=1e-4)


def test_weights_in_constant_nodes_are_judged_as_initializers_are():
    def model(weights):
        proto = g.model(g.op("MatMul", g.input(2, 4), weights))
        move_to_constant_nodes(proto.graph)
        return proto

    g, codes = Qdq(), np.arange(12, dtype=np.int8)
    matrix = g.op("Reshape", codes, np.int64([4, 3]))
    pruned = model(g.op("DequantizeLinear", matrix, np.float32([0.1, 0, 0.2]), axis=1))
    np.testing.assert_array_equal(Session(pruned).run(noise(2, 4)), run_stock(pruned, noise(2, 4)))
    g = Qdq()
    with pytest.raises(QonnxError, match="holds NaN"):
        Session(model(np.full((4, 3), np.nan, np.float32)))
