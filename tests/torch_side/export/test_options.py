"""Opsets, streams, external data, inlined functions, packed and tied weights."""

import io
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from helpers import (
    Lambda,
    calibrated,
    constants,
    eager,
    export,
    images,
    optimized_operators,
    run_stock,
)
from qonnx_core.formats import external_data, saving
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._cli.main import main
from qonnx_torch import PACT, HardSwish, Rule, validate_parity
from qonnx_torch._support.copying import borrowed_weights


def varied():
    def forward(self, x):
        a, b = self.gate(self.clip(self.conv(x))).chunk(2, 1)
        x = self.norm(nn.functional.interpolate(a * b, scale_factor=2))
        return self.head(nn.functional.gelu(x).amax(2).mean(2))

    parts = {
        "conv": nn.Conv2d(3, 8, 3),
        "clip": PACT(4, 1.0, rounding="floor"),
        "gate": HardSwish(),
    }
    return calibrated(
        Lambda(forward, **parts, norm=nn.GroupNorm(2, 4), head=nn.Linear(4, 3)), images()
    )


@pytest.mark.parametrize("opset", [17, 18, 20, 23])
def test_opsets(opset):
    model, x = varied(), images()
    proto = export(model, x, opset_version=opset).model
    onnx.checker.check_model(proto, full_check=True)
    assert {
        o.version for part in (proto, *proto.functions) for o in part.opset_import if not o.domain
    } == {opset}
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=0.02)


def test_inlined_functions():
    model, x = varied(), images()
    proto, usual = (export(model, x, inline_functions=inline).model for inline in (True, False))
    assert usual.functions
    assert not proto.functions
    assert [o.domain for o in proto.opset_import] == [""]
    np.testing.assert_array_equal(run_stock(proto, x)[0], run_stock(usual, x)[0])
    assert validate_parity(model, proto, (images(),)).ok


def test_a_file_object(tmp_path):
    class Slow(io.BytesIO):
        def write(self, data):
            return super().write(data[:1000])

    model, x = varied(), images()
    export(model, x, f=tmp_path / "m.onnx")
    for stream in (io.BytesIO(), Slow()):
        assert export(model, x, f=stream).path is None
        assert stream.getvalue() == (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset_version": 13}, "opset_version.*17"),
        ({"opset_version": "21"}, "opset_version"),
        ({"opset_version": 20, "pack_weights": True}, "needs opset 21"),
        ({"dynamic_axes": {}}, "Use dynamic_shapes"),
        ({"colour": 1}, "no option 'colour'"),
        ({"external_data": True}, "needs a path"),
        ({"f": io.StringIO()}, "open for bytes"),
        ({"f": 3}, "path of a file"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(QonnxError, match=message):
        export(PACT(), images(), **options)


def test_16_bits_need_their_opset():
    with pytest.raises(QonnxError, match="Use opset 21"):
        export(PACT(12), images(), opset_version=19)


@pytest.mark.parametrize("bits", [2, 4])
def test_packed_weights(bits):
    layers = [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU()]
    layers[3].weight.data.normal_()
    model = nn.Sequential(*layers, nn.Flatten(2), nn.Linear(64, 97))
    model, x = calibrated(model, images(), rules={"*": Rule(weight_bits=bits)}), images()
    packed, plain = (export(model, x, pack_weights=pack).model for pack in (True, False))
    count = sum(layer.weight.numel() for layer in model if isinstance(layer, nn.Conv2d | nn.Linear))
    stored = [t for t in packed.graph.initializer if t.name.endswith("weight.codes")]
    assert sum(len(tensor.raw_data) for tensor in stored) == count * bits / 8
    assert optimized_operators(packed) == optimized_operators(plain)
    assert Session(packed).kernels == Session(plain).kernels
    np.testing.assert_array_equal(Session(packed).run(x.numpy())[0], run_stock(plain, x)[0])
    assert validate_parity(model, packed, (images(),)).ok


@pytest.mark.filterwarnings("ignore:The model has no quantizer")
@pytest.mark.parametrize("mode", [None, "weight_only"])
@pytest.mark.parametrize("width", [16, 128])
def test_tied_weights_are_stored_once(mode, width):
    model = nn.Sequential(nn.Embedding(300, width), nn.Linear(width, 300, bias=False))
    model[1].weight, x = model[0].weight, torch.randint(300, (2, 5))
    model = calibrated(model, x, rules={"*": mode}) if mode else model
    proto = export(model, x).model
    assert [a.size for a in constants(proto).values() if a.size > 1000] == [300 * width]


@pytest.fixture
def small_limits(monkeypatch):
    """A small model then goes the way of one past 2 GB."""
    monkeypatch.setattr(external_data, "LARGE", 1000)
    monkeypatch.setattr(saving, "LARGEST_WEIGHTS", 2000)


def wide():
    return calibrated(nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 16, 3)), images())


def test_external_data(tmp_path):
    model, x, path = wide(), images(), tmp_path / "m.onnx"
    result = export(model, x, f=path, external_data=True)
    first = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert set(first) == {"m.onnx", "m.onnx.data"}
    assert str(tmp_path).encode() not in first["m.onnx"]
    np.testing.assert_array_equal(run_stock(onnx.load(path), x)[0], run_stock(result.model, x)[0])
    export(model, x, f=path, external_data=True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == first


def test_a_model_past_the_limit_exports_runs_verifies_and_compiles(small_limits, tmp_path):
    model, x = wide(), images()
    path, reference, compiled = (str(tmp_path / name) for name in ("m.onnx", "m.npz", "c.onnx"))
    result = export(model, x, f=path, reference=reference)
    assert any(tensor.external_data for tensor in result.model.graph.initializer)
    assert main(["verify", path, reference]) == main(["compile", path, compiled]) == 0
    assert (tmp_path / "c.onnx.data").exists()
    for each in (path, compiled):
        np.testing.assert_array_equal(
            Session(each).run(x.numpy())[0], run_stock(onnx.load(path), x)[0]
        )
    for options in ({}, {"f": path, "external_data": False}):
        with pytest.raises(QonnxError, match="Pass a path"):
            export(model, x, **options)


_KILLED = """
import os, sys, pathlib
from qonnx_core.formats import loading, saving
new, steps = loading.load_model(sys.argv[1]), int(sys.argv[3])
def dying(function):
    def call(*arguments):
        global steps
        if (steps := steps - 1) < 0:
            os._exit(9)
        return function(*arguments)
    return call
os.fsync, pathlib.Path.replace = dying(os.fsync), dying(pathlib.Path.replace)
saving.save({pathlib.Path(sys.argv[2]): new}, inputs=(), external_data=True)
"""


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_a_whole_model(tmp_path):
    x, old, path, seen = images(), wide(), tmp_path / "m.onnx", []
    results = [
        run_stock(export(m, x, f=tmp_path / "new.onnx").model, x)[0].tobytes()
        for m in (old, wide())
    ]
    for steps in (0, 3, 4, 5, 6, 7, 8):
        export(old, x, f=path, external_data=True)
        done = subprocess.run(
            [sys.executable, "-c", _KILLED, tmp_path / "new.onnx", path, str(steps)]
        )
        seen.append((done.returncode, results.index(Session(path).run(x.numpy())[0].tobytes())))
    assert seen == [(9, 0)] * 4 + [(9, 1)] * 2 + [(0, 1)]


def test_a_full_disk_leaves_both_old_files(tmp_path, monkeypatch):
    export(wide(), images(), f=tmp_path / "m.onnx", external_data=True)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving.shutil, "copyfile", full)
    with pytest.raises(QonnxError, match="No space left"):
        export(wide(), images(), f=tmp_path / "m.onnx", external_data=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.filterwarnings("ignore:The model has no quantizer")
@pytest.mark.parametrize(
    "write", [lambda w: w.data.clamp_(-0.01, 0.01), lambda w: w.detach().numpy().fill(0.01), len]
)
def test_large_weights_are_borrowed_but_never_changed(write, monkeypatch):
    monkeypatch.setattr(external_data, "LARGE", 1000)
    model = Lambda(lambda m, x: (write(m.layer.weight), m.layer(x))[1], layer=nn.Linear(600, 600))
    weight = model.layer.weight
    before, address = weight.detach().clone(), weight.data_ptr()
    export(model, torch.randn(2, 600))
    assert not torch._C._is_cow_tensor(weight)
    assert weight.data_ptr() == address
    assert torch.equal(weight, before)


def test_the_weights_of_a_calibrated_model_can_be_borrowed(monkeypatch):
    monkeypatch.setattr(external_data, "LARGE", 1000)
    model = calibrated(nn.Sequential(nn.Linear(600, 600)), torch.randn(8, 600))
    with borrowed_weights(model) as copies:
        assert id(model[0].weight) in copies
