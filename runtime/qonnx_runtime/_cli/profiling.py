"""The time of each node that `Session` runs, from onnxruntime's own profiler."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from qonnx_core.formats.loading import ModelSource
from qonnx_core.formats.scratch import scratch_file
from qonnx_runtime._session.opening import open_model
from qonnx_runtime._stock import run_by_name

_RUNS = 11
_SUFFIX = "_kernel_time"


def node_times(
    model: ModelSource, feeds: Mapping[str, Any], device: str, threads: int, same_bits: bool
) -> list[dict[str, Any]]:
    """In the order in which they run. The profiler adds a few microseconds to each."""
    with scratch_file() as path:
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(path)
        opened = open_model(model, device, threads, options, same_bits=same_bits)
        for _ in range(_RUNS):
            run_by_name(opened.session, feeds)
        events = json.loads(Path(opened.session.end_profiling()).read_bytes(), strict=False)
    microseconds: dict[tuple[str, str], list[int]] = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            name = event["name"].removesuffix(_SUFFIX)
            microseconds[name, event["args"]["op_name"]].append(event["dur"])
    # A node in a loop runs several times in one call.
    times = {
        node: statistics.median(samples) * len(samples) / _RUNS / 1e3
        for node, samples in microseconds.items()
    }
    total = sum(times.values()) or 1
    return [
        {
            "name": name,
            "kernel": op,
            "ours": name in opened.kernels,
            "ms": ms,
            "share": ms / total,
            "reason": opened.missed.get(name, ""),
        }
        for (name, op), ms in times.items()
    ]
