"""Encoders in `Session`, beside `quantize_dynamic`'s file in onnxruntime and OpenVINO's int8.

python -m benchmarks.speed.encoders [--folder KEEPS_THE_FILES] [--threads N ...] [MODEL ...]
"""

import argparse
import functools
import os
import tempfile
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["NNCF_CI"] = "1"

import numpy as np
import onnxruntime as ort

from benchmarks.accuracy.sqnr import sqnr
from benchmarks.speed.encoder_files import ENCODERS, files
from benchmarks.speed.openvino_peer import on_openvino
from benchmarks.speed.options import quiet_options
from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_runtime import Session
from qonnx_runtime._backends.library import cpu_support

# Each one's file, and whether it keeps stock's bits.
MODES = {
    "default": ("ours", True),
    "same_bits=False": ("ours", False),
    "integer attention": ("attention", False),
}
# Against `quantize_dynamic`, without VNNI and with it.
GOALS = {"default": (1.1, 1.4), "same_bits=False": (1.3, 1.8), "integer attention": (1.3, 1.8)}


def measure(targets: Targets, name: str, paths: dict[str, Path], threads: int, seconds: float):
    kinds = [kind for kind in ("ours", "dynamic") if kind in paths]
    stock, *dynamic = (ort.InferenceSession(paths[kind], quiet_options(threads)) for kind in kinds)
    ours = {
        mode: Session(paths[kind], session_options=quiet_options(threads), same_bits=same_bits)
        for mode, (kind, same_bits) in MODES.items()
    }
    share = 1 if threads == 1 else 0.85
    for batch, length in ENCODERS[name].sizes:
        feeds, label = ENCODERS[name].feeds(batch, length, 9), f"{name} {batch}x{length}, {threads}"
        runs = {mode: functools.partial(session.run, feeds) for mode, session in ours.items()}
        expected = stock.run(None, feeds)[0]
        np.testing.assert_array_equal(runs["default"]()[0], expected)
        targets.note(f"{label}: dB between the modes", sqnr(runs["same_bits=False"]()[0], expected))
        for session in dynamic:
            runs["quantize_dynamic"] = functools.partial(session.run, None, feeds)
        runs["OpenVINO"] = on_openvino(paths["nncf"], feeds, threads)
        times = median_times(runs, seconds)
        for mode in MODES:
            targets.note(f"{label}: {mode}, ms", 1e3 * times[mode])
            goals = {
                "quantize_dynamic": GOALS[mode][cpu_support().has_vnni],
                "OpenVINO": 1.25 * (mode != "default"),
            }
            for peer, goal in ((peer, goal) for peer, goal in goals.items() if peer in times):
                row = f"{label}: {mode}, against {peer}", times[peer] / times[mode]
                targets.at_least(*row, share * goal) if goal else targets.note(*row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(ENCODERS))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=10, help="for each comparison")
    options, targets = parser.parse_args(), Targets()
    print("The last number before a row's colon is the count of threads.")
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.names or ENCODERS:
            paths = files(name, options.folder or Path(temporary))
            for threads in options.threads:
                measure(targets, name, paths, threads, options.seconds)
    targets.finish()


if __name__ == "__main__":
    main()
