"""Check an installed wheel on its own platform. It needs neither PyTorch nor pytest."""

import os
import platform
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from bare_kernel import bare_kernel
from float_files import paddle_net
from kernel_cases import ALL, cases_of
from kernel_cases.transformers import TRANSFORMER
from qdq import mobile_net, noise
from qonnx_runtime import Session, library_path
from qonnx_runtime._backends.library import cpu_support
from qonnx_runtime._cli.main import main

# Emulation is slow, so of the larger cases only these many run, from each family.
SMALL, LARGE_CASES = 20_000, 2


def check_kernels():
    cases = []
    for family in map(cases_of, (*ALL, *TRANSFORMER)):
        cases += [case for case in family if case.inputs[0].size <= SMALL]
        cases += [case for case in family if case.inputs[0].size > SMALL][:LARGE_CASES]
    for name in cpu_support().runnable:
        os.environ["QONNX_ISA"] = name
        assert cpu_support().instruction_set == name
        for case in cases:
            case.check(bare_kernel(case))
    del os.environ["QONNX_ISA"]
    return len(cases)


def check_session():
    model, x = mobile_net(), noise(2, 3, 33, 40)
    session, stock = Session(model, threads=2), ort.InferenceSession(model.SerializeToString())
    assert session.kernels
    np.testing.assert_array_equal(
        session.run(x)[0], stock.run(None, {session.inputs[0].name: x})[0]
    )


def check_the_command(folder):
    source, data, result = (str(folder / name) for name in ("größe.onnx", "x.npy", "int8.onnx"))
    onnx.save(paddle_net(), source)
    np.save(data, noise(8, 3, 16, 16))
    assert main(["quantize", source, data, "-o", result, "--external-data"]) == 0
    assert main(["verify", result, data]) == 0


if __name__ == "__main__":
    assert not Path(library_path()).is_relative_to(Path(__file__).parents[1] / "runtime")
    count = check_kernels()
    check_session()
    with tempfile.TemporaryDirectory() as folder:
        check_the_command(Path(folder))
    print(
        f"{sys.platform} {platform.machine()}, onnxruntime {ort.__version__}: Session, the "
        f"command and {count} kernel cases on {', '.join(cpu_support().runnable)} are right."
    )
