"""OpenVINO as a contender."""

import functools
import os
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["NNCF_CI"] = "1"

import numpy as np
import openvino as ov


def on_openvino(path: Path, feeds: dict[str, np.ndarray], threads: int):
    """Compiled for these very sizes, which is its fastest form."""
    core = ov.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in feeds.items()})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return functools.partial(request.infer, feeds, share_inputs=True, share_outputs=True)
