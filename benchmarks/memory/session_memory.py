"""The memory of a `Session` over 10,000 runs at changing sizes."""

import resource
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.targets import Targets
from qonnx_models.mobilenet import mobilenet
from qonnx_runtime import Session
from qonnx_torch import export_quantized, quantize


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def main(path: Path) -> None:
    targets, x = Targets(), torch.randn(2, 1, 32, 32)
    qmodel, sizes = quantize(mobilenet().eval(), [x], verbose=False), ({0: "n", 2: "h", 3: "w"},)
    export_quantized(qmodel, (x,), path, dynamic_shapes=sizes, verbose=False)
    session, random, readings = Session(path, threads=2), np.random.default_rng(0), []
    for _ in range(10):
        for _ in range(1000):
            session.run(np.ones((random.integers(1, 4), 1, *random.integers(8, 160, 2)), "f4"))
        readings.append(resident_megabytes())
    targets.at_most("megabytes gained from run 1,000 to run 10,000", readings[-1] - readings[0], 5)
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary, "model.onnx"))
