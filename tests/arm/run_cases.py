"""For .ci/check-arm: run the files of write_cases.py on an Arm CPU."""

import platform
import sys
import warnings
from pathlib import Path

import numpy as np
import onnxruntime as ort

from qonnx_core.formats.reference_file import from_arrays
from qonnx_runtime import Session
from qonnx_runtime._cli.arrays import read_arrays
from qonnx_runtime._parity.engine import judge
from qonnx_runtime._parity.self_check import judge_against_itself

folder, has_dot_products = Path(sys.argv[1]), sys.argv[2] != "cortex-a53"
x = np.load(folder / "x.npy")
assert platform.machine() == "aarch64"


def is_right_in_plain(name, wanted):
    session = ort.InferenceSession(folder / f"{name}.onnx")
    return np.array_equal(session.run(None, {session.get_inputs()[0].name: x})[0], wanted)


for kind in ("dense", "depthwise") if has_dot_products else ("dense", "depthwise", "matmul"):
    overflows = kind == "depthwise" or not has_dot_products
    for name in (f"{kind}-uint8", f"{kind}-int8"):
        wanted = np.load(folder / f"{name}.npy")
        assert is_right_in_plain(name, wanted) != overflows, name
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert np.array_equal(Session(folder / f"{name}.onnx").run(x)[0], wanted), name
        assert any("can saturate" in str(each.message) for each in caught) == overflows, name

kind = "depthwise" if has_dot_products else "dense"
report = judge_against_itself(folder / f"{kind}-uint8.onnx", [x])
assert "int16 saturation" in report.headline(), report

assert is_right_in_plain("compiled", np.load(folder / "depthwise-int8.npy"))
for name in ("for-onnxruntime", "for-arm"):
    assert is_right_in_plain(name, np.load(folder / f"{name}.npy")), name
# This also compares Session, which stores weights as int8 where it may.
for name in ("for-arm", "blocks-4", "blocks-8"):
    judge(folder / f"{name}.onnx", from_arrays(read_arrays(folder / f"{name}.npz"), "")).assert_ok()
