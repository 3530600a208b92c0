"""`Session` against the fastest of onnxruntime and OpenVINO, on 33 kinds of untrained network.

python -m benchmarks.speed.families [--folder KEEPS_THE_FILES] [--sizes small large] [NAME ...]
"""

import argparse
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed.family_files import NETWORKS, make_files
from benchmarks.speed.options import quiet_options
from benchmarks.speed.runtimes import on_openvino, on_stock
from benchmarks.targets import Targets
from qonnx_core.text import as_table
from qonnx_core.timing import Run, median_times
from qonnx_runtime import Session

# No profile of these may steer a change to the kernels or to a fusion.
HELD_OUT = list(NETWORKS)[1::3]
THEIR_FILES = ("static", "dynamic", "nncf")


def on_session(path: Path, x: np.ndarray, threads: int, same_bits: bool = True) -> Run:
    session = Session(path, session_options=quiet_options(threads), same_bits=same_bits)
    return partial(session.run, x)


def contenders(folder: Path, threads: int) -> tuple[dict[str, Run], dict[str, Run]]:
    """Ours, and each peer that runs."""
    x, ours, peers = np.load(folder / "x.npy"), {}, {}
    ours["same bits"] = on_session(folder / "ours.onnx", x, threads)
    for kind in ("ours", *THEIR_FILES):
        if (path := folder / f"{kind}.onnx").exists() and attempt(on_stock, path, x, threads):
            ours[kind] = on_session(path, x, threads, same_bits=False)
    for runtime, start, kinds in (
        ("onnxruntime", on_stock, ("float", *THEIR_FILES)),
        ("OpenVINO", on_openvino, ("float", "nncf")),
    ):
        for kind in kinds:
            if run := attempt(start, folder / f"{kind}.onnx", x, threads):
                peers[f"{runtime}, {kind}"] = run
    return ours, peers


def attempt(start: Callable[..., Run], *arguments: object) -> Run | None:
    try:
        (run := start(*arguments))()
    except Exception:
        return None
    return run


def measure(folder: Path, seconds: float, threads: int) -> tuple[str, dict[str, float]]:
    """The fastest peer, and the speeds: of our file against it, and of theirs against float."""
    ours, peers = contenders(folder, threads)
    times = median_times(ours | peers, seconds)
    best, plain = min(peers, key=times.__getitem__), times["onnxruntime, float"]
    speeds = {kind: (plain if kind in THEIR_FILES else times[best]) / times[kind] for kind in ours}
    return best, speeds | {"float": plain / times["ours"]}


def main(arguments: argparse.Namespace, root: Path) -> None:
    targets, rows, results = Targets(), [], {}
    columns = ("same bits", "ours", "float", *THEIR_FILES)
    for size in arguments.sizes:
        for name in arguments.names or NETWORKS:
            if not ((folder := root / size / name) / "x.npy").exists():
                make_files(name, size == "large", folder)
            best, speeds = measure(folder, arguments.seconds, arguments.threads)
            results[name, size] = speeds
            targets.at_least(f"{name}, {size}, against {best}", speeds["ours"], 1)
            cells = (f"{speeds[key]:.2f}" if key in speeds else "" for key in columns)
            rows.append((name + "*" * (name in HELD_OUT), size, best, *cells))
    header = ("network", "input", "fastest peer", "x peer", "other bits", "x float", *THEIR_FILES)
    print(as_table(header, rows))
    print(
        "* is held out. From the fifth column on, same_bits=False. Their files are against float."
    )
    for label, names in (("all", NETWORKS), ("those held out", HELD_OUT)):
        if chosen := [speeds for (name, _), speeds in results.items() if name in names]:
            for key, how in (("same bits", ""), ("ours", ", same_bits=False")):
                mean = statistics.geometric_mean(speeds[key] for speeds in chosen)
                targets.at_least(f"geometric mean of {label}{how}", mean, 1.5)
    for kind in THEIR_FILES:
        slowest = min(speeds.get(kind, np.inf) for speeds in results.values())
        targets.at_least(f"the slowest {kind} file, against float", slowest, 1.2)
    targets.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NETWORKS))
    parser.add_argument("--folder", type=Path)
    parser.add_argument(
        "--sizes", nargs="+", choices=("small", "large"), default=["small", "large"]
    )
    parser.add_argument("--seconds", type=float, default=3, help="for each network")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        main(given, given.folder or Path(temporary))
