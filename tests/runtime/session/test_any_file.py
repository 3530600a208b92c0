"""`Session` takes the files and the inputs that a plain session takes."""

import collections
import os
import threading

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import helper, numpy_helper

from helpers import run_stock
from qdq import mobile_net, noise
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._cli.main import main

X = np.float32([[0.25, -1.5]])
# `Session` rewrites a graph that has this in it.
TABLE = """q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  t = Tanh(d)
    c = QuantizeLinear(t, s, z)  bent = DequantizeLinear(c, s, z)"""
GRID = "float s = {0.1}, uint8 z = {99}"


def parsed(text):
    head = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]> g '
    return onnx.parser.parse_model(head + text)


def assert_as_plain(proto, feeds):
    session = Session(proto)
    wanted = ort.InferenceSession(proto.SerializeToString()).run(None, feeds)
    assert repr(session.run(feeds)) == repr(wanted)
    return session


def test_maps_in_and_out(tmp_path, capsys):
    zipped = parsed("""(float[n, 2] x) => (seq(map(int64, float)) y)
        { y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (x) }""")
    assert str(assert_as_plain(zipped, {"x": X}).inputs[0]) == "x: float32[n, 2]"
    vectorizer = parsed("""(map(string, float) m) => (float[1, 2] y)
        { y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (m) }""")
    session = assert_as_plain(vectorizer, {"m": {"b": 2.0}})
    assert session.run({"b": 2.0})[0].tolist() == [[0, 2]]
    onnx.save(zipped, tmp_path / "m.onnx")
    assert main(["inspect", str(tmp_path / "m.onnx")]) == 2
    assert "has maps" in capsys.readouterr().err


def test_sparse_weights():
    proto = parsed("(float[1, 2] x) => (float[1, 2] y) { y = Add(x, w) }")
    parts = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([1]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    assert assert_as_plain(proto, {"x": X}).run(X)[0].tolist() == [[0.25, 3.5]]


def test_onnxruntimes_own_format(tmp_path):
    options, x = ort.SessionOptions(), noise(1, 3, 8, 8)
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 3
    ort.InferenceSession(mobile_net().SerializeToString(), options)
    (y,) = Session(tmp_path / "m.ort").run(x)
    np.testing.assert_array_equal(y, run_stock(mobile_net(), x)[0])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    proto = parsed("(float[1, 2] x) => (float[1, 2] y) { y = Abs(x) }")
    threading.Thread(target=pipe.write_bytes, args=[proto.SerializeToString()]).start()
    assert Session(pipe).run(X)[0].tolist() == [[0.25, 1.5]]


def test_scales_in_one_block(recwarn):
    proto = parsed(f"""(float[1, 2] x) => (uint8[1, 2] y) <{GRID}, float[1, 1] b = {{0.2}}> {{
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear <axis = 1, block_size = 2> (q, b)
        t = Tanh(d)  y = QuantizeLinear(t, s, z) }}""")
    assert_as_plain(proto, {"x": X})
    assert not recwarn


def test_a_lookup_table_may_hold_nan():
    proto = parsed("(int64[2] i) => (float[2] y) <float[2] t = {1, nan}> { y = Gather(t, i) }")
    assert_as_plain(proto, {"i": np.int64([1, 0])})


@pytest.mark.parametrize("feeds", [{"x": X}, {"x": X, "gain": np.float32([3])}])
def test_an_initializer_that_is_also_an_input(feeds):
    proto = parsed(f"""(float[1, 2] x, float[1] gain) => (float[1, 2] y)
        <{GRID}, float[1] gain = {{2}}> {{ {TABLE}  y = Mul(bent, gain) }}""")
    session = assert_as_plain(proto, feeds)
    assert session.kernels
    assert [info.name for info in session.inputs] == ["x"]


@pytest.mark.parametrize("more", [{}, {"mask": None}, {"mask": X}])
def test_an_optional_input(more):
    proto = parsed(f"""(float[1, 2] x, optional(float[1, 2]) mask) => (float[1, 2] bent, bool has)
        <{GRID}> {{ {TABLE}  has = OptionalHasElement(mask) }}""")
    session = assert_as_plain(proto, {"x": X, **more})
    assert session.kernels
    assert not session.run(X)[1]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fnuz", "int4"])
def test_types_that_numpy_lacks(name):
    dtype, kind = getattr(ml_dtypes, name), name.replace("_", "")
    number, x = getattr(onnx.TensorProto, kind.upper()), np.float32([1, -2, 6])
    widen = Session(parsed(f"({kind}[3] x) => (float[3] y) {{ y = Cast <to = 1> (x) }}"))
    narrow = Session(parsed(f"(float[3] x) => ({kind}[3] y) {{ y = Cast <to = {number}> (x) }}"))
    (y,) = narrow.run(x)
    assert y.dtype == narrow.outputs[0].dtype == dtype
    assert y.tolist() == widen.run(y)[0].tolist() == x.tolist()
    assert widen.run(y[::-1])[0].tolist() == x[::-1].tolist()
    with pytest.raises(QonnxError, match=f"astype.ml_dtypes.{name}"):
        widen.run(x)
    if name == "bfloat16":
        narrow.run_into([tensor := torch.zeros(3, dtype=torch.bfloat16)], x)
        narrow.run_into([array := np.zeros(3, dtype)], x)
        assert widen.run(tensor)[0].tolist() == array.tolist() == x.tolist()


def test_lists_and_any_mapping(tmp_path):
    proto = parsed("(float[1, 2] x) => (float[1, 2] y) { y = Abs(x) }")
    session = assert_as_plain(proto, {"x": [[1, -2.5]]})
    np.savez(tmp_path / "x.npz", x=X)
    with np.load(tmp_path / "x.npz") as archive:
        for feeds in (archive, collections.UserDict(x=X)):
            assert session.run(feeds)[0].tolist() == [[0.25, 1.5]]
    with pytest.raises(QonnxError, match="'x' twice"):
        session.run({"x": X}, x=X)


class OnAGpu:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        raise AssertionError("its memory must not be touched")


def test_a_cpu_session_refuses_tensors_on_a_gpu():
    session = Session(parsed("(float[1, 2] x) => (float[1, 2] y) { y = Abs(x) }"))
    for call in (
        lambda: session.run(OnAGpu()),
        lambda: session.run({"x": OnAGpu()}),
        lambda: session.run_into([X.copy()], x=OnAGpu()),
        lambda: session.run_into([OnAGpu()], X),
    ):
        with pytest.raises(QonnxError, match=r"on a GPU. Move it with \.cpu"):
            call()
