"""The time that `Session` takes to open a file, and the memory that it then holds.

python -m benchmarks.speed.opening FILE ...

Both are against a plain session. Each is opened in a new process, on one thread. Linux only.
"""

import argparse
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import onnxruntime as ort

from benchmarks.targets import Targets
from qonnx_runtime import InferenceSession

ROUNDS = 5


def resident_pages() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1])


def cost(kind: type[ort.InferenceSession], path: Path) -> tuple[float, int]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    pages, start = resident_pages(), time.process_time()
    session = kind(path, options)
    seconds, pages = time.process_time() - start, resident_pages() - pages
    del session
    return seconds, pages


def main(paths: list[Path]) -> None:
    targets, kinds = Targets(), (ort.InferenceSession, InferenceSession)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for path in paths:
            rounds = [list(pool.map(cost, kinds, [path] * 2)) for _ in range(ROUNDS)]
            for place, (name, most) in enumerate((("time to open", 3), ("memory held", 1.3))):
                ratio = statistics.median(ours[place] / plain[place] for plain, ours in rounds)
                targets.at_most(f"{path.name}: {name}", ratio, most)
    targets.finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    main(parser.parse_args().paths)
