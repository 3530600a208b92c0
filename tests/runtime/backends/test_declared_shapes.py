"""What a file declares of its shapes changes no result."""

import numpy as np
import onnx
import pytest

from drawn_graphs import dynamic_axes, sizes, with_stale_shapes
from helpers import needs_tuned_kernels, run_stock
from qdq import Qdq, noise
from qonnx_core.formats.loading import load_model
from qonnx_runtime._backends.cpu.compiling import compile_model
from qonnx_runtime._backends.library import options_with_kernels
from qonnx_runtime._stock import open_session
from stock_comparison import assert_true_shapes, compared

pytestmark = needs_tuned_kernels


@pytest.fixture(params=["-1", "?", "stale", "nothing"])
def declared(request):
    def declare(proto, call):
        if request.param == "stale":
            with_stale_shapes(proto, call)
            return proto
        del proto.graph.value_info[:]
        for axis in dynamic_axes([*proto.graph.input, *proto.graph.output]):
            if request.param == "-1":
                axis.dim_value = -1
            elif request.param == "?":
                axis.dim_param = "?"
        return proto

    return declare


def test_a_reshape_that_exchanges_two_sizes_stays(declared):
    g = Qdq()
    p = g.layer("MatMul", g.quantized(g.input("b", "n", 4)), 4, 4)
    proto = g.model(g.op("Sin", g.op("Reshape", p, np.int64([-1, 3, 4]))))
    calls = [[noise(*shape, 4)] for shape in ((1, 3), (2, 6), (3, 1))]
    assert compared(declared(proto, calls[0]), calls) == {"Linear": 1}


@pytest.mark.parametrize(("order", "count"), [("23", 1), ("32", 0)])
def test_a_shuffle_of_channels_is_told_from_one_of_pixels(order, count, declared, request):
    g = Qdq()
    x = g.conv(g.quantized(g.input("n", 3, "h", "w")), 12, 3, 3, 3, pads=[1] * 4)
    split = g.op("Reshape", x, sizes(g, x, "0", 2, 6, *order))
    swapped = g.op("Transpose", split, perm=[0, 2, 1, 3, 4])
    y = g.like(x, g.op("Reshape", swapped, sizes(g, x, "0", 12, *order)))
    proto, calls = g.model(g.conv(y, 5, 12, 1, 1)), [[noise(2, 3, 4, 7)]]
    kernels = compared(declared(proto, calls[0]), calls)
    # onnxruntime writes stale sizes into the Reshapes, and those need not be the image's.
    assert kernels["GatherChannels"] == (
        0 if request.node.callspec.params["declared"] == "stale" else count
    )


def test_a_row_of_factors_still_widens_a_column(declared):
    g = Qdq()
    proto = g.model(g.quantized(g.op("Mul", g.input("n", "width"), noise(32))))
    calls = [[noise(9, 32)], [noise(9, 1)]]
    assert "ScaledCodes" not in compared(declared(proto, calls[0]), calls)


def test_onnxruntime_fuses_no_more_than_in_a_plain_session():
    """Knowing that both terms have one shape, it would sum the norm in another order."""
    g = Qdq()
    x = g.input("b", "n", 64)
    rows = g.layer("MatMul", g.quantized(g.op("Reshape", x, np.int64([-1, 64]))), 64, 64)
    total = g.op("Add", g.op("Reshape", g.op("Tanh", rows), g.op("Shape", x)), x)
    proto = g.model(g.op("LayerNormalization", total, noise(64), noise(64, seed=1)))
    del proto.graph.value_info[:]
    x = noise(2, 5, 64)
    assert compared(proto, [[x]]) == {"Linear": 1}
    compiled = open_session(compile_model(load_model(proto)).model, options_with_kernels())
    results = compiled.run(None, {proto.graph.input[0].name: x})
    np.testing.assert_array_equal(results, run_stock(proto, x))


def test_sizes_as_pytorchs_exporter_computes_them_are_those_of_the_tensor():
    g = Qdq()
    image = g.input("n", 3, "h", "w")
    x = g.conv(g.quantized(image), 12, 3, 3, 3, pads=[1] * 4, strides=[2, 2])
    one, two = np.int64([1]), np.int64([2])
    pixels = []
    for axis in "23":
        less = g.op("Sub", sizes(g, image, axis), one)
        half = g.op("Div", g.op("Sub", less, g.op("Mod", less, two)), two)
        pixels.append(g.op("Add", one, half))
    split = g.op("Reshape", x, g.op("Concat", np.int64([-1, 2, 6]), *pixels, axis=0))
    swapped = g.op("Transpose", split, perm=[0, 2, 1, 3, 4])
    y = g.like(x, g.op("Reshape", swapped, g.op("Concat", np.int64([-1, 12]), *pixels, axis=0)))
    proto, calls = g.model(g.conv(y, 5, 12, 1, 1)), [[noise(2, 3, 9, 6)], [noise(3, 3, 1, 2)]]
    assert compared(proto, calls)["GatherChannels"] == 1
    assert_true_shapes(proto, [{image: x} for (x,) in calls])


def test_branches_and_loops_may_give_other_shapes_than_they_declare():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
    g (float[n, m] x, bool turns, int64 count) => (float[a, b] y)
    <float s = {0.03}, uint8 z = {120}> {
        chosen = If (turns) <
            then_branch = t () => (float[n, m] turned) { turned = Transpose (x) },
            else_branch = e () => (float[n, m] kept) { kept = Neg (x) }
        >
        last = Loop (count, "", chosen) <
            body = b (int64 i, bool go, float[n, m] old) => (bool on, float[n, m] new) {
                on = Identity (go)
                new = Transpose (old)
            }
        >
        shape = Shape (x)
        back = Reshape (last, shape)
        q = QuantizeLinear (back, s, z)
        real = DequantizeLinear (q, s, z)
        wave = Sin (real)
        again = QuantizeLinear (wave, s, z)
        y = DequantizeLinear (again, s, z)
    }""")
    calls = [[noise(2, 5), np.array(t), np.array(n)] for t in (True, False) for n in range(3)]
    assert compared(proto, calls) == {"Table": 1}
