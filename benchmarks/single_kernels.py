"""Our kernels through `Session` beside stock onnxruntime, at 1x64x160x160 on one thread.

Set QONNX_ISA to time another instruction set.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from qonnx_models.measure import on_ours, on_stock
from qonnx_runtime import Session
from qonnx_runtime._timing import median_times
from qonnx_torch import PACT, HardSigmoid, HardSwish, export_quantized
from targets import Targets

SHAPE = (1, 64, 160, 160)

HARD_SIGMOID_ON_CODES = """
<ir_version: 10, opset_import: ["": 21]>
gate (uint8[1, 64, 160, 160] x) => (uint8[1, 64, 160, 160] y)
<float sx = {0.04}, uint8 zx = {128}, float sy = {0.003921569}, uint8 zy = {0}> {
    real = DequantizeLinear(x, sx, zx)
    gated = HardSigmoid<alpha = 0.16666667>(real)
    y = QuantizeLinear(gated, sy, zy)
}
"""


class PlainFloorPact(nn.Module):
    def forward(self, x):
        low, high, scale = -0.75, 3.0, 0.25
        return low + scale * torch.floor((x - low).clamp(0.0, high + scale / 4 - low) / scale)


def speedup(stock: Path, ours: Path, x: np.ndarray) -> float:
    runs = {"stock": on_stock(stock, x), "ours": on_ours(ours, x)}
    np.testing.assert_array_equal(runs["ours"]()[0], runs["stock"]()[0])
    times = median_times(runs, seconds=4)
    return times["stock"] / times["ours"]


def main(folder: Path) -> None:
    targets = Targets()
    torch.manual_seed(0)
    x = 2 * torch.randn(SHAPE)
    stock, ours = folder / "stock.onnx", folder / "ours.onnx"

    torch.onnx.export(PlainFloorPact().eval(), (x,), stock, verbose=False)
    nodes = [node.op_type for node in onnx.load(stock).graph.node]
    assert nodes == ["Sub", "Clip", "Div", "Floor", "Mul", "Add"], nodes
    export_quantized(PACT(4, 3.0, rounding="floor", low=-0.75), (x,), ours, verbose=False)
    print("instruction set:", Session(ours).instruction_set)
    ratio = speedup(stock, ours, x.numpy())
    targets.at_least("floor-PACT, against the six nodes of torch.onnx.export", ratio, 4)

    onnx.save(onnx.parser.parse_model(HARD_SIGMOID_ON_CODES), ours)
    codes = np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    targets.at_least("DQ -> HardSigmoid -> Q on uint8", speedup(ours, ours, codes), 5)

    for layer in (HardSigmoid(), HardSwish()):
        export_quantized(layer, (x,), ours, verbose=False)
        label = f"{type(layer).__name__} on floats, against its function body"
        targets.note(label, speedup(ours, ours, x.numpy()))
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
