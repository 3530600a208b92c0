"""`InferenceSession` and `patch_onnxruntime`, against onnxruntime's own session."""

import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession as ImportedEarlier

from qdq import Qdq, mobile_net, noise
from qonnx_runtime import InferenceSession, QonnxError, patch_onnxruntime, unpatch_onnxruntime
from qonnx_runtime._stock import open_session

CPU = "CPUExecutionProvider"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = mobile_net()
    model.producer_name, model.doc_string, model.model_version = "someone", "a net", 7
    model.graph.doc_string = "its graph"
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}"})
    onnx.save(model, file := tmp_path_factory.mktemp("drop_in") / "model.onnx")
    return file


@pytest.fixture
def patched():
    patch_onnxruntime()
    yield
    unpatch_onnxruntime()


def feeds_for(session):
    return {session.get_inputs()[0].name: noise(2, 3, 20, 24)}


def described(session):
    meta = session.get_modelmeta()
    fields = "producer_name graph_name graph_description domain description version"
    ends = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return (
        [[(each.name, each.type, each.shape) for each in side] for side in ends],
        [getattr(meta, name) for name in fields.split()],
        meta.custom_metadata_map,
        session.get_providers(),
        session.get_provider_options(),
        session.get_session_options().graph_optimization_level,
    )


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_it_answers_as_a_plain_session_does(path, form):
    ours, plain = InferenceSession(form(path)), ort.InferenceSession(form(path))
    assert isinstance(ours, ort.InferenceSession)
    assert "IntegerBlock" in ours.kernels.values()
    assert described(ours) == described(plain)
    assert ours._model_path == plain._model_path  # Optimum reads it.


def test_each_way_to_run(path):
    session, done, results = InferenceSession(path), threading.Event(), []
    feeds, name = feeds_for(session), session.get_outputs()[0].name
    results += session.run([name], feeds, ort.RunOptions())
    values = {key: ort.OrtValue.ortvalue_from_numpy(x) for key, x in feeds.items()}
    results.append(session.run_with_ort_values(None, values)[0].numpy())
    binding = session.io_binding()
    binding.bind_cpu_input(*next(iter(feeds.items())))
    binding.bind_output(name)
    session.run_with_iobinding(binding)
    results += binding.copy_outputs_to_cpu()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    (threaded := InferenceSession(path, options)).run_async(
        None, feeds, lambda ys, *_: (results.append(ys[0].copy()), done.set()), None
    )
    assert done.wait(60)
    assert threaded.get_session_options().intra_op_num_threads == 2
    np.testing.assert_array_equal(results, ort.InferenceSession(path).run(None, feeds) * 4)


def test_providers_as_libraries_pass_them(path):
    with pytest.warns(UserWarning, match="not in available"):
        session = InferenceSession(path, None, ["NoSuchExecutionProvider", CPU], [{}, {}])
    assert session.kernels
    session.set_providers([(CPU, {"arena_extend_strategy": "kSameAsRequested"})])
    assert session.kernels
    feeds = feeds_for(session)
    np.testing.assert_array_equal(*(s.run(None, feeds) for s in (session, open_session(path))))


def test_with_optimizers_switched_off_it_is_a_plain_session(path):
    assert not InferenceSession(path, disabled_optimizers=["QDQSelectorActionTransformer"]).kernels


@pytest.mark.parametrize("source", ["no such file.onnx", b"no model", 5])
def test_errors_are_onnxruntimes_own(source):
    with pytest.raises(Exception, match=r"ONNXRuntimeError|Unable to load") as expected:
        ort.InferenceSession(source)
    with pytest.raises(expected.type):
        InferenceSession(source)


def test_an_unsound_model_runs_as_before_with_a_warning():
    g = Qdq()
    model = g.model(g.op("QuantizeLinear", g.input(4), np.float32(-1), np.uint8(9)), dtype=np.uint8)
    with pytest.warns(UserWarning, match="stock onnxruntime.*negative"):
        session = InferenceSession(model.SerializeToString())
    assert session.run(None, {session.get_inputs()[0].name: np.ones(4, "f4")})[0][0] == 8


def test_same_bits_is_checked():
    with pytest.raises(QonnxError, match="True or False"):
        patch_onnxruntime(same_bits="no")


def test_the_patch_reaches_earlier_imports_and_subclasses(path, patched):
    class Own(ImportedEarlier):
        pass

    sessions = ImportedEarlier(path), Own(str(path), providers=[CPU])
    assert all(session.kernels for session in sessions)
    # Parity needs a session that is truly plain.
    plain = open_session(path)
    assert not hasattr(plain, "kernels")
    unpatch_onnxruntime()
    assert not hasattr(ort.InferenceSession(path), "kernels")
    feeds = feeds_for(plain)
    np.testing.assert_array_equal(sessions[0].run(None, feeds), plain.run(None, feeds))
