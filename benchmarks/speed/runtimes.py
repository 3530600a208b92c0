"""`Session` beside stock onnxruntime and OpenVINO, on whole networks.

python -m benchmarks.speed.runtimes [--folder CACHE] [NETWORK ...]
"""

import argparse
import functools
import math
import os
import statistics
import subprocess
import tempfile
import warnings
from pathlib import Path
from unittest import mock

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["NNCF_CI"] = "1"

import nncf
import numpy as np
import onnx
import onnxruntime as ort
import openvino as ov

from benchmarks.speed import openvino_peer
from benchmarks.speed.networks import NETWORKS, files, our_file
from benchmarks.speed.options import quiet_options
from benchmarks.targets import Targets
from qonnx_core.text import as_table
from qonnx_core.timing import median_times
from qonnx_runtime import Session
from qonnx_runtime._backends.library import cpu_support

FLOAT, OURS, ON_AVX2, ON_THEIRS = "stock float", "Session", "Session avx2", "Session onnxruntime"
# Of each ratio at batch 1 on one thread, with two threads or at batch 8.
KEPT = 0.85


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
    return openvino_peer.on_openvino(path, {"x": x}, threads)


def by_nncf(name: str, plain: Path) -> Path:
    """OpenVINO's own way to int8."""
    if not (path := plain.with_name(f"{name}.nncf.xml")).exists():
        data = nncf.Dataset([NETWORKS[name].batch(1, seed).numpy() for seed in range(4)])
        model = ov.Core().read_model(plain)
        model = nncf.quantize(model, data, subset_size=4)
        ov.save_model(model, path, compress_to_fp16=False)
    return path


def on_session(path: Path, x: np.ndarray, threads: int, instruction_set: str | None = None):
    """It also checks the bits, unless stock onnxruntime's sums would saturate."""
    chosen = {"QONNX_ISA": instruction_set} if instruction_set else {}
    with warnings.catch_warnings(record=True) as corrections, mock.patch.dict(os.environ, chosen):
        session = Session(path, session_options=quiet_options(threads))
    if not corrections and len(x) == threads == 1:
        np.testing.assert_array_equal(session.run(x)[0], on_stock(path, x, threads)()[0])
    return functools.partial(session.run, x)


def contenders(name: str, folder: Path) -> dict:
    """Each makes a function to time, from an input and a count of threads."""
    paths, bind = files(name, folder), functools.partial
    makers = {f"stock {kind}": bind(on_stock, path) for kind, path in paths.items()}
    makers["OpenVINO float"] = bind(on_openvino, paths["float"])
    makers["OpenVINO int8"] = bind(on_openvino, by_nncf(name, paths["float"]))
    makers[OURS] = bind(on_session, paths["ours"])
    makers[ON_THEIRS] = bind(on_session, paths["onnxruntime"])
    if "avx2" in cpu_support().runnable:
        makers[ON_AVX2] = bind(on_session, paths["ours"], instruction_set="avx2")
    if name == "resnet18":
        makers["Session W4A4"] = bind(on_session, our_file(name, folder, bits=4))
    return makers


def measure(name: str, makers: dict, seconds: float, batch: int = 1, threads: int = 1) -> dict:
    x = NETWORKS[name].batch(batch, 9).numpy()
    return median_times(
        {label: make(x, threads) for label, make in makers.items()}, seconds=seconds
    )


def fastest(times: dict[str, float], *starts: str) -> str:
    return min((label for label in times if label.startswith(starts)), key=times.__getitem__)


def run_network(name: str, folder: Path, seconds: float, peak: float, targets: Targets):
    """A row of the table, and the lead over the best peer."""
    title, makers = NETWORKS[name].title, contenders(name, folder)
    times = measure(name, makers, seconds)
    best = fastest(times, "stock", "OpenVINO")
    stock = fastest(times, "stock ours", "stock onnxruntime")
    over_float = (1.8 if name == "convnext" else 2.5) if cpu_support().has_vnni else 1.5
    goals = [(FLOAT, over_float), (best, 1.0)]
    if name == "mobilenet_v3":
        goals.append((stock, 3.0 if cpu_support().has_vnni else 2.5))
        opening = median_times(
            {"": functools.partial(Session, folder / f"{name}.ours8.onnx")}, seconds=3
        )
        targets.at_most(f"{title}, seconds to open", opening[""], 1)
    if name == "resnet18":
        targets.at_least(f"{title}, W4A4 against W8A8", times[OURS] / times["Session W4A4"], 1.4)

    def ratio(measured: dict[str, float], peer: str, ours: str = OURS) -> str:
        return f"{measured[peer] / measured.get(ours, math.nan):.2f}"

    few = {label: makers[label] for label in (OURS, *dict(goals))}
    others = {
        "2 threads": measure(name, few, seconds / 2, threads=2),
        "batch 8": measure(name, few, seconds / 2, batch=8),
    }
    for peer, goal in goals:
        targets.at_least(f"{title} against {peer}", times[peer] / times[OURS], goal)
        for setting, measured in others.items():
            targets.at_least(f"  {setting}", measured[peer] / measured[OURS], KEPT * goal)
    work = multiply_adds(folder / f"{name}.float.onnx", NETWORKS[name].batch(1, 9).numpy())
    row = (
        title,
        f"{1e3 * times[OURS]:.1f}",
        *(ratio(times, peer) for peer in (FLOAT, stock, fastest(times, "OpenVINO"))),
        ratio(times, "stock onnxruntime", ON_THEIRS),
        *(f"{ratio(each, FLOAT)}, {ratio(each, best)}" for each in others.values()),
        f"{ratio(times, FLOAT, ON_AVX2)}, {ratio(times, best, ON_AVX2)}",
        f"{work / times[OURS] / peak:.0%}",
    )
    return row, times[best] / times[OURS]


def main(names: list[str], folder: Path, seconds: float) -> None:
    targets, peak = Targets(), core_peak()
    targets.note(f"the core's peak in GMAC/s; OpenVINO is {ov.get_version()[:8]}", peak / 1e9)
    results = [run_network(name, folder, seconds, peak, targets) for name in names]
    rows, leads = zip(*results, strict=True)
    lead, goal = statistics.geometric_mean(leads), 2 if cpu_support().has_vnni else 1.7
    targets.at_least("geometric mean against the fastest peer", lead, goal)
    header = ("network", "ms", "x float", "x stock int8", "x OpenVINO", "their file", "peak")
    print(as_table(header, [(*row[:6], row[-1]) for row in rows]))
    print(as_table(("network", "2 threads", "batch 8", "AVX2"), [(r[0], *r[6:-1]) for r in rows]))
    print("Pairs are against float onnxruntime, and against the fastest peer.")
    targets.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NETWORK", help=", ".join(NETWORKS))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--seconds", type=float, default=6, help="for each network")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        main(arguments.names or list(NETWORKS), folder, arguments.seconds)
