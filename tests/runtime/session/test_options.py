"""The caller's options work as in a plain session, and neither they nor any file is harmed."""

import gc
import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qonnx_runtime
from helpers import needs_tuned_kernels, run_stock
from qdq import mobile_net, noise
from qonnx_core.formats import external_data
from qonnx_core.formats.loading import load_model
from qonnx_runtime import QonnxError, Session, library_path
from qonnx_runtime._backends.cpu import plan
from qonnx_runtime._backends.cpu.compiling import compile_model

X = noise(1, 3, 8, 8)
GAIN = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
g (uint8[256] x) => (uint8[256] y) <float step = {0.02}, float gain = {2}, uint8 zero = {128}> {
    real = DequantizeLinear(x, step, zero)
    bent = Tanh(real)
    scaled = Mul(bent, gain)
    y = QuantizeLinear(scaled, step, zero)
}""")
CODES = np.arange(256, dtype=np.uint8)
WITHOUT_KERNELS = "on stock onnxruntime, without our kernels"


def assert_right(session):
    np.testing.assert_array_equal(session.run(X)[0], run_stock(mobile_net(), X)[0])


@pytest.mark.parametrize("large", [0, external_data.LARGE], ids=["large", "small"])
def test_a_saved_optimized_file_is_a_plain_sessions(large, tmp_path, monkeypatch):
    monkeypatch.setattr(external_data, "LARGE", large)
    path, options = tmp_path / "model.onnx", ort.SessionOptions()
    onnx.save(mobile_net(), path, save_as_external_data=True, location="model.onnx.data")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.log_severity_level = 3
    session = Session(path, session_options=options)
    assert session.kernels
    assert_right(session)
    assert {file: file.read_bytes() for file in before} == before
    assert set(tmp_path.iterdir()) == {*before, tmp_path / "optimized.onnx"}
    (saved,) = ort.InferenceSession(tmp_path / "optimized.onnx").run(None, {"v0": X})
    np.testing.assert_array_equal(saved, session.run(X)[0])


def test_a_file_that_only_the_options_name_is_not_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.context_model_external_initializers_file_name", "m.data")
    with pytest.warns(UserWarning, match=WITHOUT_KERNELS):
        assert_right(Session(mobile_net(), session_options=options))
    assert not list(tmp_path.iterdir())


def state_of(options):
    names = [name for name in dir(options) if not name.startswith("_")]
    return {name: value for name in names if not callable(value := getattr(options, name))}


def test_options_are_never_changed_even_for_a_moment(monkeypatch):
    monkeypatch.setattr(external_data, "LARGE", 0)
    options = ort.SessionOptions()
    before, seen = state_of(options), []

    class Watched(ort.InferenceSession):
        def __init__(self, *args, **kwargs):
            seen.append(state_of(options))
            super().__init__(*args, **kwargs)

    monkeypatch.setattr("qonnx_runtime._stock.StockSession", Watched)
    with ThreadPoolExecutor(2) as pool:
        opened = pool.map(lambda n: Session(GAIN, threads=n, session_options=options), (1, 2))
        assert all(session.kernels for session in opened)
    assert seen
    assert all(state == before for state in seen)
    with pytest.raises(RuntimeError, match="does not have"):
        options.get_session_config_entry("session.optimized_model_external_initializers_file_name")
    # It would be registered twice if Session had left it there.
    options.register_custom_ops_library(library_path())
    ort.InferenceSession(GAIN.SerializeToString(), options)
    assert Session(GAIN, session_options=options).kernels


@needs_tuned_kernels
def test_their_settings_take_effect(tmp_path):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = Session(mobile_net(), session_options=options)
    assert not any(kernel.startswith("Integer") for kernel in session.kernels.values())
    assert [session.end_profiling()] == list(map(str, tmp_path.iterdir()))


@pytest.mark.parametrize("name", ["gain", "of_another_model"])
def test_shared_initializers(name, recwarn):
    options, gain = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.array(0.5, "f4"))
    options.add_initializer(name, gain)
    (wanted,) = ort.InferenceSession(GAIN.SerializeToString(), options).run(None, {"x": CODES})
    session = Session(GAIN, session_options=options)
    np.testing.assert_array_equal(session.run(CODES)[0], wanted)
    assert bool(session.kernels) == (name != "gain") == (not recwarn)


def test_external_initializers(tmp_path):
    path, proto = tmp_path / "m.onnx", mobile_net()
    arrays = {t.name: onnx.numpy_helper.to_array(t) for t in proto.graph.initializer}
    onnx.save(proto, path, save_as_external_data=True, location="gone")
    (tmp_path / "gone").unlink()
    names = [tensor.name for tensor in proto.graph.initializer if tensor.external_data]
    values = [ort.OrtValue.ortvalue_from_numpy(arrays[name]) for name in names]
    options = ort.SessionOptions()
    options.add_external_initializers(names, values)
    assert_right(Session(path, session_options=options))


def test_providers_that_are_attached_to_the_options():
    options = ort.SessionOptions()
    # A policy could pick the emulated NPU, if an earlier test has registered that.
    devices = [each for each in ort.get_ep_devices() if each.ep_name == "CPUExecutionProvider"]
    options.add_provider_for_devices(devices, {})
    with pytest.warns(UserWarning, match="threads has no effect") as caught:
        assert_right(Session(mobile_net(), threads=1, session_options=options))
    assert len(caught) == 1


def test_the_callers_own_operators(monkeypatch):
    """Our library stands in for the caller's, and the private options get none."""
    proto = plan.rewrite_for_cpu(load_model(GAIN), ort.SessionOptions()).model
    options = ort.SessionOptions()
    options.register_custom_ops_library(library_path())
    monkeypatch.setattr(ort.SessionOptions, "register_custom_ops_library", lambda *_: None)
    session = Session(proto, session_options=options)
    np.testing.assert_array_equal(session.run(CODES)[0], run_stock(GAIN, CODES)[0])


def test_without_a_temporary_folder(tmp_path, monkeypatch):
    onnx.save(mobile_net(), path := tmp_path / "m.onnx")
    monkeypatch.setattr(tempfile, "tempdir", str(path / "unwritable"))
    assert Session(path).kernels
    monkeypatch.setattr(external_data, "LARGE", 0)
    with pytest.warns(UserWarning, match=f"{WITHOUT_KERNELS}.*TMPDIR"):
        assert_right(Session(path))


def test_a_fault_in_a_rewrite_costs_only_speed(monkeypatch):
    monkeypatch.setattr(plan, "pointwise", lambda graph, backend: 1 / 0)
    with pytest.warns(UserWarning, match=f"{WITHOUT_KERNELS}: ZeroDivisionError"):
        assert_right(Session(mobile_net()))


@pytest.mark.parametrize("library", [None, b"no library"], ids=["missing", "broken"])
def test_without_the_kernel_library(library, tmp_path, monkeypatch):
    compiled = compile_model(load_model(GAIN)).model
    if library:
        (tmp_path / Path(library_path()).name).write_bytes(library)
    monkeypatch.setattr(qonnx_runtime, "__path__", [str(tmp_path)])
    with pytest.warns(UserWarning, match="stock onnxruntime alone.*install") as caught:
        session = Session(mobile_net())
    assert (len(caught), session.kernels, session.instruction_set) == (1, {}, "none")
    assert_right(session)
    with pytest.raises(QonnxError, match="A compiled file needs our kernels"):
        Session(compiled)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_opens_a_session(monkeypatch):
    inside, finish, stock = threading.Event(), threading.Event(), ort.InferenceSession

    def slowly(*args, **kwargs):
        if threading.current_thread() is loader:
            inside.set()
            finish.wait()
        return stock(*args, **kwargs)

    monkeypatch.setattr("qonnx_runtime._stock.StockSession", slowly)
    loader = threading.Thread(target=Session, args=[GAIN], kwargs={"threads": 1})
    loader.start()
    assert inside.wait(60)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        try:
            os._exit(not (Session(GAIN, threads=1).kernels and gc.isenabled()))
        finally:
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    finish.set()
    loader.join()
    assert status == 0
