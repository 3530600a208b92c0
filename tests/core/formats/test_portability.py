"""The ways in which Windows differs, played on any system."""

import mmap
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import onnx

from helpers import run_stock
from qdq import mobile_net, noise
from qonnx_core.formats import external_data, scratch
from qonnx_core.formats.loading import load_model
from qonnx_core.formats.saving import save
from qonnx_runtime import Session


def test_a_large_model_is_saved_and_run(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(external_data, "LARGE", 0)
    monkeypatch.delattr(mmap, "MADV_DONTNEED", raising=False)
    monkeypatch.setattr(os, "fsync", lambda handle: os.write(handle, b""))  # needs it writable
    save({tmp_path / "m.onnx": load_model(mobile_net())}, inputs=(), external_data=True)
    with monkeypatch.context() as mapped:
        mapped.setattr(shutil, "rmtree", lambda *args, **kwargs: None)
        session, x = Session(tmp_path / "m.onnx"), noise(1, 3, 8, 8)
    assert session.kernels
    np.testing.assert_array_equal(session.run(x)[0], run_stock(mobile_net(), x)[0])
    assert list(temporary.iterdir())
    with scratch.scratch_file():
        pass
    assert not list(temporary.iterdir())


def test_the_command_prints_in_any_encoding(tmp_path):
    proto = mobile_net()
    next(node for node in proto.graph.node if node.op_type == "Conv").name = "卷积"
    onnx.save(proto, tmp_path / "m.onnx")
    command = [sys.executable, "-m", "qonnx_runtime", "inspect", tmp_path / "m.onnx"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert rb"\u5377\u79ef" in printed
    assert b"-----" in printed
