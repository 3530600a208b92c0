"""The `qonnx` command."""

import json
import subprocess
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

from helpers import SmallResNet, calibrated, export, images, run_stock, with_constant
from qdq import Qdq
from qonnx_runtime._backends.library import cpu_support
from qonnx_runtime._cli.main import main
from qonnx_runtime._parity import cuts
from qonnx_torch import Rule


class Reader(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = [{"x": x}]

    def get_next(self):
        return self.feeds.pop() if self.feeds else None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder, model, x = tmp_path_factory.mktemp("files"), SmallResNet().eval(), images(8)
    export(model, x, f=folder / "float.onnx")
    export(calibrated(model, x), x, f=folder / "ours.onnx", reference=folder / "reference.npz")
    rules = {"block.conv2": Rule(weight_bits=2)}
    export(calibrated(model, x, rules=rules, rounding="nearest"), x, f=folder / "coarse.onnx")
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        folder / "float.onnx", folder / "peer.onnx", Reader(x.numpy()), **options
    )
    np.save(folder / "x.npy", x.numpy())
    return folder


@pytest.fixture
def qonnx(folder, monkeypatch, capfd):
    monkeypatch.chdir(folder)

    def run(line, code=0):
        """Its JSON result. The plain form must work too."""
        assert main(line.split()) == code
        plain = capfd.readouterr()
        if code == 2:
            assert (plain.out, plain.err.count("\n")) == ("", 1)
            return plain.err
        assert plain.out
        assert main([*line.split(), "--json"]) == code
        return json.loads(capfd.readouterr().out)

    return run


def test_verify_repeats_the_check_of_export(qonnx, folder):
    report = qonnx("verify ours.onnx reference.npz --html report.html")
    assert (report["verdict"], len(report["layers"]), report["warnings"]) == ("pass", 11, [])
    assert "block.conv1.weight" in (folder / "report.html").read_text()
    edited = with_constant(onnx.load("ours.onnx"), "block.conv1.weight.codes", np.negative)
    onnx.save(edited, "edited.onnx")
    assert (
        "block.conv1.weight: changed weights"
        in qonnx("verify edited.onnx reference.npz", 1)["headline"]
    )


def test_verify_needs_no_torch(folder):
    script = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('qonnx_runtime')"
    command = [sys.executable, "-c", script, "verify", "ours.onnx", "reference.npz"]
    assert (
        b"Parity: pass"
        in subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout
    )


MERGED = """<ir_version: 10, opset_import: ["" : 21]>
twice (float[8, 3, 12, 12] x) => (float[8, 3, 12, 12] y)
<float a = {0.03}, float b = {0.047}, uint8 za = {128}, uint8 zb = {100}> {
    first = QuantizeLinear (x, a, za)
    between = DequantizeLinear (first, a, za)
    second = QuantizeLinear (between, b, zb)
    y = DequantizeLinear (second, b, zb)
}"""


def test_verify_with_inputs_alone(qonnx, folder):
    assert qonnx("verify ours.onnx x.npy")["warnings"] == []
    onnx.save(onnx.parser.parse_model(MERGED), "merged.onnx")
    assert "optimizer rewrite" in qonnx("verify merged.onnx x.npy", 1)["headline"]
    main(["verify", "peer.onnx", "x.npy", "--html", "peer.html"])
    assert "can saturate on x86 without VNNI" in (folder / "peer.html").read_text()


def test_run(qonnx):
    x = np.load("x.npy")
    np.savez("named.npz", x=np.asfortranarray(x))
    np.savez_compressed("unnamed.npz", x.astype(">f4"))
    for inputs in ("x.npy", "named.npz", "unnamed.npz"):
        assert qonnx(f"run ours.onnx {inputs} -o out.npz")["outputs"][0]["shape"] == [8, 5]
        np.testing.assert_array_equal(
            np.load("out.npz")["output"], run_stock(onnx.load("ours.onnx"), x)[0]
        )


def test_inspect(qonnx):
    for name in ("ours", "peer"):
        assert [row["integer"] for row in qonnx(f"inspect {name}.onnx")["layers"]] == [True] * 4
    grouped = nn.ConvTranspose2d(4, 4, 1, groups=2)
    layers = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1, groups=4), nn.Conv2d(4, 4, 1), grouped
    rules = {"0": "float", "1": Rule(activation_bits=12)}
    export(calibrated(nn.Sequential(*layers), images(), rules=rules), images(), f="mixed.onnx")
    assert [row["reason"] for row in qonnx("inspect mixed.onnx")["layers"]] == [
        "its input is float, from the model's input, and not from a DQ",
        "its input is uint16, and the kernels take 8 bits",
        "",
        "onnxruntime has no integer kernel for it, and to be written as a Conv it needs 2 axes "
        "with one stride, one group, no dilation and explicit padding",
    ]


def test_bench(qonnx):
    result = qonnx("bench ours.onnx --seconds 0.05")
    assert result["same_bits"]
    assert result["speedup"] == pytest.approx(result["stock_ms"] / result["session_ms"])


def test_bench_at_a_shape_beside_float_and_by_layer(qonnx, monkeypatch):
    shapes, stock = set(), onnxruntime.InferenceSession.run

    def watched(session, names, feeds):
        shapes.update(x.shape for name, x in feeds.items() if name == "x")
        return stock(session, names, feeds)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    result = qonnx("bench ours.onnx --seconds 0.05 --shape batch=5 --float float.onnx --layers")
    assert result["speedup_over_float"] == pytest.approx(result["float_ms"] / result["session_ms"])
    assert sum(row["share"] for row in result["layers"]) == pytest.approx(1)
    kernels = [row["kernel"] for row in result["layers"]]
    # A stem is a block, with the input's Q.
    assert sum("Conv" in kernel or "Block" in kernel for kernel in kernels) == 3
    assert sum(row["ours"] for row in result["layers"]) == result["kernels"]
    qonnx("bench ours.onnx --seconds 0.05 --shape x=2x3x12x12")
    assert shapes == {(5, 3, 12, 12), (2, 3, 12, 12)}


@pytest.mark.parametrize(
    "line", ["run ours.onnx double.npy -o y.npz", "verify ours.onnx double.npy"]
)
def test_float64_is_converted_with_a_word(line, qonnx, capfd):
    x = np.load("x.npy")
    np.save("double.npy", x.astype(">f8"))
    assert main(line.split()) == 0
    said = capfd.readouterr().err
    assert said == "qonnx: warning: Converted the input 'x' from float64 to float32.\n"
    if "y.npz" in line:
        (wanted,) = run_stock(onnx.load("ours.onnx"), x)
        np.testing.assert_array_equal(np.load("y.npz")["output"], wanted)


NOISY = """<ir_version: 10, opset_import: ["" : 21]>
noisy (float[8, 3, 12, 12] x) => (float[8, 3, 12, 12] y) <float s = {0.03}, uint8 z = {128}> {
    noise = RandomNormalLike (x)
    chance = Sigmoid (x)
    coin = Bernoulli (chance)
    sum = Sum (x, noise, coin)
    codes = QuantizeLinear (sum, s, z)
    levels = DequantizeLinear (codes, s, z)
    bent = Tanh (levels)
    again = QuantizeLinear (bent, s, z)
    y = DequantizeLinear (again, s, z)
}"""


def test_a_model_that_draws_noise(qonnx):
    onnx.save(onnx.parser.parse_model(NOISY), "noisy.onnx")
    assert len(qonnx("verify noisy.onnx x.npy")["layers"]) == 3
    assert qonnx("bench noisy.onnx --seconds 0.01")["same_bits"]
    assert qonnx("compile noisy.onnx compiled.onnx")["kernels"]
    nodes = onnx.load("compiled.onnx").graph.node
    assert not any(attribute.name == "seed" for node in nodes for attribute in node.attribute)


@pytest.mark.parametrize(
    "error", [OSError(28, "No space left"), MemoryError(), RuntimeError("bug")]
)
def test_an_error_is_never_a_verdict(error, qonnx, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(cuts.CutGraph, "run", fail)
    assert "could not finish" in qonnx("verify ours.onnx reference.npz", 2)


def test_names_reach_the_terminal_as_text(qonnx, capfd):
    name = "fc\x1b[2J\x9b\r\u202e"
    model = calibrated(nn.Sequential(OrderedDict({name: nn.Conv2d(3, 4, 1)})), images())
    names = {"input_names": [name], "output_names": [f"{name}out"]}
    result = export(model, images(), f="named.onnx", reference="named.npz", **names)
    np.save("wide.npy", np.load("x.npy").astype(float))
    for line in (
        "verify named.onnx named.npz --html named.html",
        "inspect named.onnx",
        "run named.onnx wide.npy -o y.npz",
        "bench named.onnx --seconds 0.01 --layers",
        "run named.onnx reference.npz -o y.npz",
    ):
        main(line.split())
        said = "".join(capfd.readouterr())
        assert r"fc\x1b[2J" in said, line
        assert said.replace("\n", "").isprintable(), line
    for text in (str(result.parity), Path("named.html").read_text()):
        assert text.replace("\n", "").isprintable()


def test_compare_shows_where_the_noise_begins(qonnx):
    rows = qonnx("compare float.onnx coarse.onnx --inputs x.npy")["layers"]
    decibels = {row["name"]: row["decibels"] for row in rows}
    assert decibels["block.conv1.Conv"] > 35 > 25 > decibels["block.conv2.Conv"]
    assert min(row["decibels"] for row in qonnx("compare float.onnx peer.onnx")["layers"]) > 10


BAD = {
    "": "required",
    "verify ours.onnx": "required",
    "inspect missing.onnx": "cannot read",
    "inspect x.npy": "corrupt",
    "verify ours.onnx ours.onnx": "numpy.save",
    "verify ours.onnx cut.npz": "numpy.save",
    "verify ours.onnx newer.npz": "Upgrade",
    "verify ours.onnx hollow.npz": "corrupt",
    "run ours.onnx pickled.npy -o out.npz": "without pickles",
    "run ours.onnx bytes.npy -o out.npz": "astype",
    "run ours.onnx huge.npy -o out.npz": "which float32 cannot hold",
    "bench ours.onnx --shape width=3": "but got 'width'",
    "bench ours.onnx --shape batch=0": "AXIS=SIZE",
    "bench ours.onnx --shape x=1x3x9x9": "but got shape",
    "run ours.onnx other.npz -o out.npz": "named 'image'",
    "run ours.onnx text.npz -o out.npz": "other things",
    "run ours.onnx x.npy -o nowhere/out.npz": "folder does not exist",
    "run ours.onnx x.npy -o ours.onnx": "one of the inputs",
    "bench ours.onnx --threads -1": "threads",
    "bench ours.onnx --seconds 0": "above 0",
}


@pytest.mark.parametrize("line", BAD)
def test_bad_input_gets_one_line(line, qonnx, folder):
    x = np.load("x.npy")
    (folder / "cut.npz").write_bytes((folder / "reference.npz").read_bytes()[:999])
    for name, version in (("newer", 99), ("hollow", 1)):
        np.savez(name, qonnx_reference=np.frombuffer(b'{"version": %d}' % version, np.uint8))
    np.save("pickled.npy", np.array([{}]))
    np.save("bytes.npy", x.astype(np.uint8))
    np.save("huge.npy", 1e300 * x.astype(float))
    np.savez("other.npz", image=x)
    with zipfile.ZipFile("text.npz", "w") as archive:
        archive.writestr("x.txt", "1, 2")
    assert BAD[line] in qonnx(line, 2)


@pytest.mark.skipif(cpu_support().is_arm, reason="the reasons are those of x86")
def test_a_missed_fusion_says_why(qonnx):
    g = Qdq()
    y = g.quantized(g.conv(g.quantized(g.input(1, 4, 5, 5, 5, 5)), 4, 4, 3, 3, 3, 3))
    y = g.quantized(g.op("Softmax", y))
    onnx.save(g.model(y), "missed.onnx")
    missed = qonnx("inspect missed.onnx")["missed"]
    reasons = {row["reason"] for row in missed}
    assert {"it slides over more than two axes", "we have no kernel for QLinearSoftmax"} < reasons
    assert [row["share"] for row in missed] == sorted(
        (row["share"] for row in missed), reverse=True
    )
    timed = qonnx("bench missed.onnx --seconds 0.01 --layers")["layers"]
    assert {row["reason"] for row in timed} - {""} == reasons
    assert not any("Conv" in row["name"] for row in qonnx("inspect ours.onnx")["missed"])
