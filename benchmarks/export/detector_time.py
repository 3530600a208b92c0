"""Export time of a YOLOv5n-sized detector with dynamic batch, height and width.

Each side runs in a fresh process, since the second would find SymPy's caches filled by the first.
"""

import multiprocessing
import time

import torch
from torch import nn

from benchmarks.export.yolo import Yolo
from benchmarks.targets import Targets
from qonnx_models.photos import crops
from qonnx_torch import export_quantized, quantize

SHAPES = ({0: "batch", 2: "height", 3: "width"},)


def seconds(is_ours: bool) -> float:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, x = Yolo(), crops(1, seed=1, size=256)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(crops(4, seed=0, size=256))
    model = quantize(model.eval(), [x], verbose=False) if is_ours else model.eval()
    export = export_quantized if is_ours else torch.onnx.export
    start = time.perf_counter()
    export(model, (x,), dynamic_shapes=SHAPES, verbose=False)
    return time.perf_counter() - start


def main() -> None:
    targets = Targets()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, theirs = pool.map(seconds, [True, False], chunksize=1)
    targets.note("export_quantized, check included, seconds", ours)
    targets.note("torch.onnx.export on the float model, seconds", theirs)
    targets.at_most("their ratio", ours / theirs, 2.5)
    targets.finish()


if __name__ == "__main__":
    main()
