"""Our kernels through `Session` beside stock onnxruntime, at 1x64x160x160 on one thread.

Set QONNX_ISA to time another instruction set.
"""

import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch import nn

from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_models.measure import on_ours, on_stock
from qonnx_runtime import Session
from qonnx_torch import PACT, HardSigmoid, HardSwish, export_quantized

SHAPE = (1, 64, 160, 160)


class PlainFloorPact(nn.Module):
    def forward(self, x):
        low, high, scale = -0.75, 3.0, 0.25
        return low + scale * torch.floor((x - low).clamp(0.0, high + scale / 4 - low) / scale)


def on_codes(body: str, *shapes: tuple[int, ...]) -> onnx.ModelProto:
    """`body` from the real values a, b and c to y, with a Q and a DQ at each `PAIR(name)`."""
    lines = [f"{x} = DequantizeLinear({x}_codes, s, z)" for x in "abc"[: len(shapes)]]
    pair = r"\1_codes = QuantizeLinear(\1, \2, z) \1_real = DequantizeLinear(\1_codes, \2, z)"
    lines += [re.sub(r"PAIR\((\w+), (\w+)\)", pair, body), "y_codes = QuantizeLinear(y, t, z)"]
    inputs = [f"uint8{list(shape)} {x}_codes" for x, shape in zip("abc", shapes, strict=False)]
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        g ({", ".join(inputs)}) => (uint8{list(shapes[0])} y_codes)
        <float s = {{0.04}}, float t = {{0.07}}, float u = {{0.008}},
         float half = {{0.5}}, uint8 z = {{120}}>
        {{ {" ".join(lines)} }}""")


ADAIN = "p = Mul(a, b) PAIR(p, t) y = Add(p_real, c)"
GATE = """p = Add(a, b) PAIR(p, t) q = Sigmoid(a) PAIR(q, u) r = Sub(q_real, half) PAIR(r, u)
    y = Mul(p_real, r_real)"""
LAST, CHANNELS = (1, 160, 160, 64), (1, 64, 1, 1)
ON_CODES = {
    "HardSigmoid": (5, "y = HardSigmoid<alpha = 0.16666667>(a)", SHAPE),
    "HardSwish": (8, "y = HardSwish(a)", SHAPE),
    "SiLU": (8, "p = Sigmoid(a) PAIR(p, u) y = Mul(a, p_real)", SHAPE),
    "AdaIN": (4, ADAIN, SHAPE, CHANNELS, CHANNELS),
    "AdaIN with the channels last": (None, ADAIN, LAST, (64,), (64,)),
    "SPAN's gate": (2.5, GATE, SHAPE, SHAPE),
}


def speedup(stock: Path, ours: Path, *x: np.ndarray) -> float:
    runs = {"stock": on_stock(stock, *x), "ours": on_ours(ours, *x)}
    np.testing.assert_array_equal(runs["ours"]()[0], runs["stock"]()[0])
    times = median_times(runs, seconds=4)
    return times["stock"] / times["ours"]


def main(folder: Path) -> None:
    targets = Targets()
    ort.set_default_logger_severity(3)  # Not every graph uses every constant.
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

    random = np.random.default_rng(0)
    for name, (target, body, *shapes) in ON_CODES.items():
        onnx.save(on_codes(body, *shapes), ours)
        ratio = speedup(ours, ours, *(random.integers(0, 256, s, np.uint8) for s in shapes))
        label = f"{name} on uint8"
        targets.at_least(label, ratio, target) if target else targets.note(label, ratio)

    for layer in (HardSigmoid(), HardSwish()):
        export_quantized(layer, (x,), ours, verbose=False)
        label = f"{type(layer).__name__} on floats, against its function body"
        targets.note(label, speedup(ours, ours, x.numpy()))
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
