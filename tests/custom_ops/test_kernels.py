"""Each instruction set against stock onnxruntime or NumPy, bit for bit."""

import functools

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import helper

from helpers import export, run_stock
from qonnx_runtime import QonnxError, Session, library_path
from qonnx_torch import PACT, HardSigmoid, HardSwish

# Empty, below one vector, with tails, and several blocks of the thread pool.
SIZES = (0, 1, 7, 33, 97, 1000, 300_001)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 3, -3, 1e-45, 3e38, -3e38], np.float32)


@pytest.fixture(autouse=True, params=["portable", "avx2", "avx512", "avx512vbmi"])
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("QONNX_ISA", request.param)
    try:
        chosen = Session(exported("sigmoid")).instruction_set
    except QonnxError:
        if request.param == "portable":
            raise
        pytest.skip(f"this CPU has no {request.param}")
    assert chosen == request.param


LAYERS = {
    "sigmoid": (HardSigmoid, "HardSigmoid", (-1,)),
    "swish": (HardSwish, "HardSwish", (-1,)),
    "floor": (lambda: PACT(4, 2.3, rounding="floor", low=-0.7), "Pact", (-1,)),
    "signed": (lambda: PACT(8, 2.3, signed=True), "Pact", (-1,)),
    "16 bits": (lambda: PACT(16, 2.3), "Pact", (-1,)),
    "channels first": (lambda: PACT(3, [1.0, 2.0, 3.0], True), "Pact", (-1, 3, 5)),
    "channels last": (lambda: PACT(3, torch.rand(19) + 1, True, axis=-1), "Pact", (-1, 19)),
}


@functools.cache
def exported(name):
    layer, _, shape = LAYERS[name]
    return export(layer(), torch.randn(2, *shape[1:])).model


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(
        actual[numbers].view(np.uint32), expected[numbers].view(np.uint32)
    )


@pytest.mark.parametrize("name", LAYERS)
def test_float_kernels_equal_their_function_bodies(name):
    _, kernel, shape = LAYERS[name]
    session, generator = Session(exported(name), threads=2), np.random.default_rng(0)
    assert list(session.kernels.values()) == [kernel]
    for size in SIZES:
        x = 3 * generator.standard_normal((size // len(shape) ** 2, *shape[1:]), np.float32)
        x.flat[: len(SPECIAL)] = SPECIAL[: x.size]
        assert_same_bits(session.run(x)[0], run_stock(exported(name), x)[0])


@pytest.mark.parametrize("source", ["uint8", "int8"])
@pytest.mark.parametrize("target", ["uint8", "int8"])
def test_hard_sigmoid_on_codes_from_another_tool(source, target):
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        g ({source}[n] x) => ({target}[n] y)
        <float a = {{0.04}}, {source} b = {{99}}, float c = {{0.004}}, {target} d = {{3}}> {{
            real = DequantizeLinear(x, a, b)
            gated = HardSigmoid(real)
            y = QuantizeLinear(gated, c, d)
        }}""")
    session = Session(proto, threads=2)
    assert list(session.kernels.values()) == ["Table"]
    for size in SIZES:
        x = np.random.default_rng(size).integers(0, 256, size, np.uint8).view(source)
        np.testing.assert_array_equal(session.run(x)[0], run_stock(proto, x)[0], strict=True)


def bare_kernel(kernel, result, inputs, **attributes):
    """One node of our domain, in a plain session that has only been given the library."""
    kinds = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in inputs.items()}
    graph = helper.make_graph(
        [helper.make_node(kernel, list(inputs), ["y"], domain="qonnx_kernels", **attributes)],
        "g",
        [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()],
        [helper.make_tensor_value_info("y", result, None)],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("qonnx_kernels", 1)]
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(library_path())
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return ort.InferenceSession(proto.SerializeToString(), options).run(None, inputs)[0]


def test_tables_of_every_shape():
    generator, codes = np.random.default_rng(0), np.arange(256)
    tables = [np.full(256, 7), codes, generator.permutation(256)]
    for _ in range(60):
        first, last = sorted(generator.integers(0, 256, 2))
        line = generator.uniform(-3, 3) * (codes - generator.integers(256)) + 128
        bumpy = line + (codes == generator.integers(256)) * generator.integers(3)
        tables += [np.rint(bumpy).clip(0, 255), generator.permutation(256)[codes.clip(first, last)]]
    x = generator.integers(0, 256, 40_001, np.uint8)
    for table in (table.astype(np.uint8) for table in tables):
        y = bare_kernel("Table", onnx.TensorProto.UINT8, {"x": x, "table": table})
        np.testing.assert_array_equal(y, table[x])


def test_pact_codes():
    x = 3 * np.random.default_rng(0).standard_normal((5, 3, 37), np.float32)
    low, step = np.float32([-1, 0, 0.3]), np.float32([0.01, 0.3, 0.07])
    inputs = {"x": x, "low": low, "step": step}
    y = bare_kernel("PactCodes", onnx.TensorProto.UINT8, inputs, axis=1, half=0.5, top=200.0)
    steps = (x - low[:, None]) / step[:, None] + np.float32(0.5)
    np.testing.assert_array_equal(y, np.floor(steps).clip(0, 200))


@pytest.mark.parametrize(
    ("channels", "attributes", "message"),
    [
        (3, {"axis": 5, "top": 9.0}, "axis is out of range"),
        (4, {"axis": 1, "top": 9.0}, "one for each channel"),
        (0, {"axis": 1, "top": 9.0}, "one for each channel"),
        (3, {"axis": 1, "top": 300.0}, "top must be"),
        (3, {"axis": 1}, "top"),
    ],
)
def test_a_malformed_node_is_an_error_and_no_crash(channels, attributes, message):
    ones = np.ones(channels, np.float32)
    inputs = {"x": np.ones((2, 3), np.float32), "low": ones, "step": ones}
    with pytest.raises(Exception, match=message):
        bare_kernel("PactCodes", onnx.TensorProto.UINT8, inputs, half=0.0, **attributes)


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("QONNX_ISA", "mmx")
    with pytest.raises(QonnxError, match="QONNX_ISA"):
        Session(exported("sigmoid"))
