"""Time sessions side by side, and see which operators they really run."""

import json
import platform
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime as ort

from qonnx_core.timing import Run
from qonnx_runtime import Session


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    vnni = " with VNNI" if "vnni" in text else ""
    return (name[1] if name else platform.machine()) + vnni


def stock_session(path: Path, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    """Plain onnxruntime on one thread."""
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def on_stock(path: Path, *inputs: np.ndarray) -> Run:
    session = stock_session(path)
    feeds = {info.name: x for info, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feeds)


def on_ours(path: Path, *inputs: np.ndarray) -> Run:
    session = Session(path, threads=1)
    return lambda: session.run(*inputs)


def operators_run(path: Path, *inputs: np.ndarray, ours: bool) -> Counter[str]:
    """How often each operator appears in onnxruntime's profile of one run."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        if ours:
            session = Session(path, session_options=options)
            session.run(*inputs)
        else:
            session = stock_session(path, options)
            names = (info.name for info in session.get_inputs())
            session.run(None, dict(zip(names, inputs, strict=True)))
        events = json.loads(Path(session.end_profiling()).read_text())
    return Counter(e["args"]["op_name"] for e in events if e["name"].endswith("_kernel_time"))
