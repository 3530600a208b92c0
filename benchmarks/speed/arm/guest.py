"""On Arm: run each file in a plain session and in Session, between marks for counter.c."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

from qonnx_runtime import Session

os.environ["QONNX_RACE"] = "0"
options = ort.SessionOptions()
options.intra_op_num_threads = 1


def counted(run, *arguments):
    run(*arguments)
    os.getppid()
    result = run(*arguments)
    os.getppid()
    return result[0]


for path in map(Path, sys.argv[1:]):
    x, stock = np.load(path.with_suffix(".npy")), ort.InferenceSession(path, options)
    wanted = counted(stock.run, None, {stock.get_inputs()[0].name: x})
    np.testing.assert_array_equal(counted(Session(path, threads=1).run, x), wanted, path.name)
