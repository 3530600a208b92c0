"""How long it takes to export users' own quantizers, and how that grows with depth."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_models.measure import on_ours, on_stock
from qonnx_models.photos import crops
from qonnx_models.research_pact import with_floor_pact
from qonnx_models.resnet18 import pretrained
from qonnx_torch import export_quantized


def in_turns(first: Callable[[], object], second: Callable[[], object]) -> float:
    """The first's time over the second's: the median of three, after one round to warm up."""
    ratios = []
    for _ in range(4):
        start = time.perf_counter()
        first()
        middle = time.perf_counter()
        second()
        ratios.append((middle - start) / (time.perf_counter() - middle))
    return statistics.median(ratios[1:])


def chain(depth: int) -> nn.Module:
    layers = []
    for _ in range(depth):
        layers += [nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16, momentum=1), nn.ReLU()]
    model = nn.Sequential(*layers)
    model(torch.randn(8, 16, 16, 16))  # gives BatchNorm its statistics
    return with_floor_pact(model)


def main(folder: Path) -> None:
    targets, model, x = Targets(), pretrained(), crops(2, seed=2)
    quantized, ours, plain = with_floor_pact(model), folder / "ours.onnx", folder / "float.onnx"
    ratio = in_turns(
        lambda: export_quantized(quantized, (x,), ours, verbose=False),
        lambda: torch.onnx.export(model, (x,), plain, dynamic_shapes=({0: "n"},), verbose=False),
    )
    targets.at_most("floor-PACT ResNet-18, against torch.onnx.export on the float one", ratio, 2)
    runs = {path.stem: on_stock(path, x[:1].numpy()) for path in (ours, plain)}
    times = median_times({**runs, "session": on_ours(ours, x[:1].numpy())}, 10)
    targets.note("speed of that file in Session against float", times["float"] / times["session"])
    targets.note("speed of that file against float", times["float"] / times["ours"])

    deep, shallow, x = chain(100), chain(10), torch.randn(2, 16, 16, 16)
    ratio = in_turns(
        lambda: export_quantized(deep, (x,), verbose=False),
        lambda: export_quantized(shallow, (x,), verbose=False),
    )
    targets.at_most("100 layers against 10", ratio, 12)
    targets.finish()


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
