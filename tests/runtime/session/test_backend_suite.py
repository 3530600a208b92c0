"""Each case of ONNX's own backend suite that plain onnxruntime runs gives its bits in `Session`."""

import ctypes
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.backend.test.loader import load_model_tests

from qonnx_runtime import Session

pytestmark = pytest.mark.slow


def cases():
    with warnings.catch_warnings(action="ignore"):
        nodes = load_model_tests(kind="node")
    for case in nodes:
        yield case.name, case.model, case.data_sets[0][0]
    for case in load_model_tests(kind="simple"):
        files = sorted(Path(case.model_dir).glob("test_data_set_0/input_*.pb"))
        yield case.name, onnx.load(Path(case.model_dir, "model.onnx")), map(onnx.load_tensor, files)


def as_feed(x):
    """As a plain session needs it: an OrtValue for each type that NumPy lacks."""
    if isinstance(x, onnx.TensorProto):
        x = onnx.numpy_helper.to_array(x)
    if not isinstance(x, np.ndarray | np.generic):
        return x
    if (x := np.asarray(x)).dtype.isbuiltin != 2:
        return x
    stored = onnx.numpy_helper.from_array(x)
    data = stored.raw_data.ljust(x.nbytes, b"\0")
    array = np.frombuffer(data, f"u{x.itemsize}").reshape(x.shape).copy()
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, stored.data_type)


def bits(y):
    if isinstance(y, ort.OrtValue):
        size = y.tensor_size_in_bytes()
        return tuple(y.shape()), ctypes.string_at(y.data_ptr(), size) if size else b""
    if isinstance(y, list):
        return list(map(bits, y))
    if not isinstance(y, np.ndarray):
        return y
    return y.shape, y.tolist() if y.dtype == object else onnx.numpy_helper.from_array(y).raw_data


def run_plain(data, feeds):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(data, options)
    try:
        return session.run(None, feeds)
    except RuntimeError:  # An output has a type that NumPy lacks.
        wrap = ort.OrtValue.ortvalue_from_numpy
        values = {k: wrap(x) if isinstance(x, np.ndarray) else x for k, x in feeds.items()}
        return session.run_with_ort_values(None, values)


def test_onnx_backend_suite():
    count, faults = 0, []
    for name, model, inputs in cases():
        data = model.SerializeToString()
        feeds = {info.name: as_feed(x) for info, x in zip(model.graph.input, inputs, strict=False)}
        try:
            wanted = run_plain(data, feeds)
        except Exception:
            continue
        count += 1
        try:
            if bits(Session(data, threads=1).run(feeds)) != bits(wanted):
                faults.append(f"{name}: other bits")
        except Exception as error:
            faults.append(f"{name}: {error}")
    print(f"{count} cases")
    assert count > 1500
    assert faults == []
