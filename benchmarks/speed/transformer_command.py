"""The command line that the benchmarks of encoders and of decoding share."""

import argparse
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks.targets import Targets

Files = dict[str, Path]


def run(
    description: str,
    models: Collection[str],
    files: Callable[[str, Path], Files],
    measure: Callable[[Targets, str, Files, int, float], None],
) -> None:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(models))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=10, help="for each comparison")
    options, targets = parser.parse_args(), Targets()
    print("The last number before a row's colon is the count of threads.")
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.names or models:
            paths = files(name, options.folder or Path(temporary))
            for threads in options.threads:
                measure(targets, name, paths, threads, options.seconds)
    targets.finish()
