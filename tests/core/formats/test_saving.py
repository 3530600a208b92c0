"""No output replaces an input, or another output, by any name."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from torch import nn

from helpers import calibrated, export, images
from qdq import noise
from qonnx_core.formats import saving
from qonnx_runtime import QonnxError, Session, quantize_onnx
from qonnx_runtime._cli.main import main
from qonnx_torch import validate_parity

pytestmark = pytest.mark.every_case
HEADER = '<ir_version: 10, opset_import: ["" : 21, "own" : 1]>'


def every_file():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def save_with_data(proto, name, location):
    options = {"location": location, "convert_attribute": True}
    onnx.save(proto, name, save_as_external_data=True, **options)


@pytest.fixture
def untouched(tmp_path, monkeypatch):
    """A float file that was renamed, so that its weights lie under the name of a new one's."""
    monkeypatch.chdir(tmp_path)
    text = f"{HEADER} g (float[n, 64] x) => (float[n, 64] y) {{ y = MatMul(x, w) }}"
    proto = onnx.parser.parse_model(text.replace(', "own" : 1', ""))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(noise(64, 64), "w"))
    save_with_data(proto, "float.onnx", "model.onnx.data")
    Path("samples").mkdir()
    np.save("samples/0.npy", noise(32, 64))
    np.savez("kept.npz", x=noise(32, 64, seed=1))
    Path("samples/1.npz").symlink_to("../kept.npz")
    Path("alias").symlink_to(".")
    Path("linked.onnx.data").symlink_to("model.onnx.data")
    os.link("float.onnx", "twin.onnx")
    before = every_file()
    yield
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    "line",
    [
        "quantize float.onnx samples -o model.onnx --external-data",
        "quantize float.onnx samples -o linked.onnx --external-data",
        "quantize float.onnx samples -o alias/alias/model.onnx.data",
        "quantize float.onnx samples -o samples/0.npy",
        "quantize float.onnx samples -o kept.npz",
        "quantize alias/float.onnx kept.npz -o twin.onnx",
        "run float.onnx samples/1.npz -o kept.npz",
        "verify float.onnx kept.npz --html linked.onnx.data",
        "compile float.onnx samples/1.npz --inputs kept.npz",
    ],
)
def test_commands(line, untouched, capsys):
    assert main(line.split()) == 2
    assert "one of the inputs" in capsys.readouterr().err


def test_another_name_works_even_beside_the_samples(untouched):
    for _ in range(2):
        quantize_onnx("float.onnx", "samples", "samples/q.onnx", external_data=True, verbose=False)
    assert Session("samples/q.onnx").run(noise(2, 64))[0].shape == (2, 64)


def test_weights_that_turn_out_too_large_for_one_file(untouched, monkeypatch, capsys):
    monkeypatch.setattr(saving, "LARGEST_WEIGHTS", 100)
    for line in ("quantize float.onnx samples -o model.onnx", "compile float.onnx model.onnx"):
        assert main(line.split()) == 2
        assert "one of the inputs" in capsys.readouterr().err
    assert not Path("model.onnx").exists()


def test_models_and_data_in_memory_that_refer_to_files(untouched):
    proto, mapped = onnx.load("float.onnx", load_external_data=False), "samples/0.npy"
    with np.load("kept.npz") as archive:
        for model, batches, output in [
            (proto, "samples", "model.onnx.data"),
            (proto.SerializeToString(), "samples", "model.onnx.data"),
            ("float.onnx", [{"x": np.load(mapped, mmap_mode="r")[:8]}], mapped),
            ("float.onnx", archive, "kept.npz"),
        ]:
            with pytest.raises(QonnxError, match="one of the inputs"):
                quantize_onnx(model, batches, output, verbose=False)


def test_data_that_only_a_function_reads(untouched, capsys):
    proto = onnx.parser.parse_model(f"""{HEADER}
        g (float[n, 64] x) => (float[n, 64] y) {{ y = own.layer(x) }}
        <domain: "own", opset_import: ["" : 21]>
        layer (x) => (y) {{ w = Constant<value = float {{0}}>() y = MatMul(x, w) }}""")
    proto.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(noise(64, 64)))
    save_with_data(proto, "calls.onnx", "calls.bin")
    assert Path("calls.bin").stat().st_size == 4 * 64 * 64
    assert main(["run", "calls.onnx", "kept.npz", "-o", "calls.bin"]) == 2
    assert "one of the inputs" in capsys.readouterr().err


def test_the_optimized_model_of_a_session(untouched):
    options = ort.SessionOptions()
    options.optimized_model_filepath = "model.onnx.data"
    with pytest.raises(QonnxError, match="one of the inputs"):
        Session("float.onnx", session_options=options)


def test_a_report_keeps_the_files_that_it_is_about(tmp_path):
    model, x = calibrated(nn.Conv2d(3, 64, 3), images()), images()
    result = export(model, x, f=(path := tmp_path / "m.onnx"), external_data=True)
    for report in (result.parity, validate_parity(model, path, (x,))):
        for name in ("m.onnx", "m.onnx.data"):
            with pytest.raises(QonnxError, match="one of the inputs"):
                report.save_html(tmp_path / name)
        report.save_html(tmp_path / "m.html")
    onnx.checker.check_model(path)


def test_two_outputs_of_one_export(tmp_path):
    model, path = calibrated(nn.Conv2d(3, 64, 3), images()), tmp_path / "m.onnx"
    (tmp_path / "link").symlink_to(path)
    with (tmp_path / "open").open("wb") as stream:
        for options in (
            {"f": path, "reference": tmp_path / "link"},
            {"f": path, "reference": tmp_path / "m.onnx.data", "external_data": True},
            {"f": stream, "reference": tmp_path / "open"},
        ):
            with pytest.raises(QonnxError, match="would both be"):
                export(model, images(), **options)
    assert not path.exists()
