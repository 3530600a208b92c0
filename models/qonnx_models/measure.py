"""Time sessions side by side, and see which operators they really run."""

import json
import platform
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime as ort

from qonnx_runtime import Session

Run = Callable[[], object]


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


def on_stock(path: Path, x: np.ndarray) -> Run:
    session = stock_session(path)
    feeds = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feeds)


def on_ours(path: Path, x: np.ndarray) -> Run:
    session = Session(path, threads=1)
    return lambda: session.run(x)


def median_times(runs: Mapping[str, Run], seconds: float = 2.0) -> dict[str, float]:
    """Seconds for each call. They take turns, so that the machine's noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for name, run in runs.items():
            run()  # brings its own data back into the caches
            for _ in range(3):
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}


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
