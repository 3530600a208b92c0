"""QONNX files from Brevitas, in `Session` and in the executor of the qonnx package.

python -m benchmarks.speed.qonnx_files

The nets are untrained, with the layers of FINN's example for CIFAR-10.
"""

import tempfile
from functools import partial
from pathlib import Path

import brevitas.nn as qnn
import numpy as np
import torch
from brevitas import quant
from brevitas.export import export_qonnx
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.util.cleanup import cleanup_model
from torch import nn

from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_runtime import Session


def net(bits: int) -> nn.Module:
    weights = {"bias": False, "weight_bit_width": bits}
    activation = partial(qnn.QuantReLU, bit_width=bits)
    if bits == 1:
        weights["weight_quant"] = quant.SignedBinaryWeightPerTensorConst
        activation = partial(qnn.QuantIdentity, quant.SignedBinaryActPerTensorConst)
    layers, before = [qnn.QuantIdentity(bit_width=8)], 3
    for index, width in enumerate((64, 64, 128, 128, 256, 256)):
        layers += [qnn.QuantConv2d(before, width, 3, **weights), nn.BatchNorm2d(width)]
        layers += [activation(), *[nn.MaxPool2d(2)] * (index in (1, 3))]
        before = width
    layers += [nn.Flatten(), qnn.QuantLinear(256, 512, **weights), nn.BatchNorm1d(512)]
    model = nn.Sequential(*layers, activation(), qnn.QuantLinear(512, 10, **weights))
    for _ in range(30):  # These set the statistics of its norms and its ranges.
        model(torch.randn(8, 3, 32, 32))
    return model.eval()


@torch.no_grad()
def measure(targets: Targets, bits: int, path: Path) -> None:
    export_qonnx(net(bits), torch.randn(1, 3, 32, 32), export_path=str(path))
    session, cleaned = Session(path, threads=1), cleanup_model(ModelWrapper(str(path)))

    def executed(x: np.ndarray) -> np.ndarray:
        return next(iter(execute_onnx(cleaned, {cleaned.graph.input[0].name: x}).values()))

    inputs = torch.randn(32, 1, 3, 32, 32).numpy()
    is_same = [np.allclose(session.run(x)[0], executed(x), 1e-4, 1e-4) for x in inputs]
    # The executor sums in float32, whose noise can move a code at a threshold.
    targets.note(f"{bits} bits: share of inputs with the same result", np.mean(is_same))
    runs = {"ours": partial(session.run, inputs[0]), "executor": partial(executed, inputs[0])}
    times = median_times(runs)
    targets.at_least(f"{bits} bits: against the executor", times["executor"] / times["ours"], 10)


if __name__ == "__main__":
    torch.manual_seed(0)
    report = Targets()
    with tempfile.TemporaryDirectory() as folder:
        for each in (1, 2, 4, 8):
            measure(report, each, Path(folder, "net.onnx"))
    report.finish()
