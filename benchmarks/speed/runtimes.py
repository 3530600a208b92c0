"""`Session` beside stock onnxruntime and OpenVINO, on whole networks.

python -m benchmarks.speed.runtimes [--folder KEEPS_THE_FILES] [NETWORK ...]
"""

import argparse
import functools
import math
import os
import subprocess
import tempfile
import warnings
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["NNCF_CI"] = "1"

import nncf
import numpy as np
import onnx
import onnxruntime as ort
import openvino as ov

from benchmarks.speed.networks import NETWORKS, files
from benchmarks.speed.options import quiet_options
from benchmarks.targets import Targets
from qonnx_core.text import as_table
from qonnx_core.timing import median_times
from qonnx_runtime import Session

# At batch 1 on one thread: against stock on the same file, and against the fastest peer.
TARGETS = {"mobilenet": (2.0, 1.1), "efficientnet": (1.8, 1.0)}
KINDS = ("ours", "onnxruntime")


def core_peak() -> float:
    """Multiply-adds a second, or NaN on another CPU than x86."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peak"), Path(__file__).with_name("peak.cc")
        if subprocess.run(["c++", "-O2", "-march=native", source, "-o", program]).returncode:
            return math.nan
        return float(subprocess.check_output([program]))


def multiply_adds(plain: Path, x: np.ndarray) -> int:
    model = onnx.load(plain)
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    names = {name for node in layers for name in (node.input[0], node.output[0])}
    names -= {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = ort.InferenceSession(model.SerializeToString())
    arrays = dict(
        zip((o.name for o in session.get_outputs()), session.run(None, {"x": x}), strict=True)
    )
    taps = {tensor.name: math.prod(tensor.dims[1:]) for tensor in model.graph.initializer}
    return sum(
        arrays[node.output[0]].size
        * (taps[node.input[1]] if node.op_type == "Conv" else arrays[node.input[0]].shape[-1])
        for node in layers
    )


def on_stock(path: Path, x: np.ndarray, threads: int):
    session = ort.InferenceSession(path, quiet_options(threads))
    return functools.partial(session.run, None, {session.get_inputs()[0].name: x})


def on_openvino(path: Path, x: np.ndarray, threads: int):
    core = ov.Core()
    model = core.read_model(path)
    model.reshape(list(x.shape))
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return functools.partial(request.infer, x, share_inputs=True, share_outputs=True)


def by_nncf(name: str, plain: Path) -> Path:
    """OpenVINO's own way to int8."""
    if not (path := plain.with_name(f"{name}.nncf.xml")).exists():
        data = nncf.Dataset([NETWORKS[name].batch(1, seed).numpy() for seed in range(4)])
        kind = nncf.ModelType.TRANSFORMER if name == "distilbert" else None
        model = ov.Core().read_model(plain)
        model = nncf.quantize(model, data, subset_size=4, model_type=kind)
        ov.save_model(model, path, compress_to_fp16=False)
    return path


def measure(name: str, paths: dict[str, Path], batch: int, threads: int) -> dict[str, float]:
    x = NETWORKS[name].batch(batch, 9).numpy()
    runs = {f"stock {kind}": on_stock(path, x, threads) for kind, path in paths.items()}
    for kind in KINDS:
        with warnings.catch_warnings(record=True) as corrections:
            session = Session(paths[kind], session_options=quiet_options(threads))
        runs[f"Session {kind}"] = functools.partial(session.run, x)
        if not corrections:
            np.testing.assert_array_equal(session.run(x)[0], runs[f"stock {kind}"]()[0])
    runs["OpenVINO float"] = on_openvino(paths["float"], x, threads)
    runs["OpenVINO nncf"] = on_openvino(by_nncf(name, paths["float"]), x, threads)
    runs["OpenVINO onnxruntime"] = on_openvino(paths["onnxruntime"], x, threads)
    return median_times(runs, seconds=6)


def main(names: list[str], folder: Path) -> None:
    targets, peak, rows = Targets(), core_peak(), []
    targets.note(f"the core's peak in GMAC/s; OpenVINO is {ov.get_version()[:8]}", peak / 1e9)
    for name in names:
        paths, ratios = files(name, folder), {}
        work = multiply_adds(paths["float"], NETWORKS[name].batch(1, 9).numpy())
        for batch, threads in ((1, 1), (1, 2), (8, 1), (8, 2)):
            times = measure(name, paths, batch, threads)
            openvino = min(t for label, t in times.items() if label.startswith("OpenVINO"))
            best = min(t for label, t in times.items() if not label.startswith("Session"))
            for kind in KINDS:
                ours, stock = times[f"Session {kind}"], times[f"stock {kind}"]
                ratios[kind, batch, threads] = stock / ours, best / ours
                against = (f"{t / ours:.2f}" for t in (stock, times["stock float"], openvino))
                share = f"{batch * work / ours / threads / peak:.0%}"
                rows.append(
                    (name, kind, str(batch), str(threads), f"{1e3 * ours:.1f}", *against, share)
                )
        goals = TARGETS.get(name, (1.0,))
        for kind in KINDS:
            for threads, factor in ((1, 1.0), (2, 0.85)):
                for peer, ratio, goal in zip(
                    ("stock", "the fastest peer"), ratios[kind, 1, threads], goals, strict=False
                ):
                    targets.at_least(
                        f"{name}, file of {kind}, {threads} threads, against {peer}",
                        ratio,
                        factor * goal,
                    )
        if name == "mobilenet":
            opening = median_times({"open": functools.partial(Session, paths["ours"])}, seconds=6)
            targets.at_most("seconds to open a Session on it", opening["open"], 1)
    header = "network", "file", "batch", "threads", "ms", "x stock", "x float", "x OpenVINO", "peak"
    print(as_table(header, rows))
    targets.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NETWORK", help=", ".join(NETWORKS))
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.names or list(NETWORKS), arguments.folder or Path(temporary))
