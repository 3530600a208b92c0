"""A compiled file is right on any CPU, and `Session` is right where plain onnxruntime saturates."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from helpers import needs_tuned_kernels, on_haswell, operators, run_as_written, run_stock
from qdq import Qdq, mobile_net, noise
from qonnx_core.scheme.saturation import Hazard
from qonnx_runtime import QonnxError, Session, library_path
from qonnx_runtime._backends.cpu import signed_weights
from qonnx_runtime._cli.main import main


def compiled(proto, folder):
    onnx.save(proto, folder / "in.onnx")
    assert main(["compile", str(folder / "in.onnx"), str(folder / "out.onnx")]) == 0
    return onnx.load(folder / "out.onnx")


def full_range_net():
    """With scales that are powers of two, float arithmetic gives the right codes on every CPU."""
    g = Qdq(exact=True)
    x = g.conv(g.quantized(g.input("n", 16, 6, 6), 0.02), 16, 16, 3, 3, largest=127)
    x = g.conv(x, 16, 8, 1, 1, group=2, largest=127)
    x = g.quantized(g.layer("MatMul", x, 4, 24, largest=127))
    return g.model(x)


@needs_tuned_kernels
def test_a_compiled_file_needs_only_the_library(tmp_path):
    proto, options = compiled(mobile_net(), tmp_path), ort.SessionOptions()
    assert [operators(proto)[name] for name in ("IntegerBlock", "IntegerConv")] == [2, 3]
    options.register_custom_ops_library(library_path())
    plain = ort.InferenceSession(proto.SerializeToString(), options)
    for x in (noise(1, 3, 33, 47), noise(2, 3, 20, 20)):
        (expected,) = run_stock(mobile_net(), x)
        np.testing.assert_array_equal(plain.run(None, {"v0": x})[0], expected)
        np.testing.assert_array_equal(Session(proto).run(x)[0], expected)


def test_float_layers_keep_no_layout_of_this_cpu(tmp_path):
    g = Qdq()
    proto = g.model(g.op("Conv", g.input(1, 16, 9, 9), noise(32, 16, 3, 3)))
    assert {node.domain for node in compiled(proto, tmp_path).graph.node} == {""}


@pytest.mark.filterwarnings("ignore:Plain onnxruntime can saturate")
def test_the_right_bits_on_a_cpu_that_saturates(tmp_path):
    proto, x = full_range_net(), noise(2, 16, 6, 6)
    expected, tensor = run_as_written(proto, x)[0], torch.from_numpy(x)
    assert np.mean(on_haswell(proto, tensor, tmp_path) != expected) > 0.1
    np.testing.assert_array_equal(on_haswell(proto, tensor, tmp_path, "Session"), expected)
    portable = compiled(proto, tmp_path)
    np.testing.assert_array_equal(on_haswell(portable, tensor, tmp_path, library_path()), expected)


def test_it_warns_where_it_corrects_and_only_there(monkeypatch, recwarn):
    monkeypatch.setattr(signed_weights, "cpu_hazards", lambda: Hazard.X86)
    Session(mobile_net())
    assert not recwarn
    with pytest.warns(UserWarning, match="can saturate in .*, .*, .* on this CPU"):
        Session(full_range_net())


def test_a_compiled_file_is_refused_where_the_source_is_needed(tmp_path, capsys):
    proto, path = compiled(mobile_net(), tmp_path), str(tmp_path / "out.onnx")
    for command in (["inspect", path], ["compile", path, str(tmp_path / "again.onnx")]):
        assert main(command) == 2
        assert "compiled from" in capsys.readouterr().err
    proto.metadata_props[0].value = "2"
    with pytest.raises(QonnxError, match=r"format version 2.*Upgrade"):
        Session(proto)
