"""Three ways to write a convolution with integer inputs and weights, but no quantizer after it."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_models.measure import on_stock

_IN_INTEGERS = """
    sums = ConvInteger <pads = [1, 1, 1, 1]> (x, w)
    wide = Cast <to = 1> (sums)
    product = Mul (wide, scale)
    y = Add (product, scale)"""
_IN_FLOATS = """
    levels = DequantizeLinear (x, scale)
    weight = DequantizeLinear (w, scale)
    y = Conv <pads = [1, 1, 1, 1]> (levels, weight)"""
OURS = "ConvInteger with uint8 weights"
FORMS = {
    OURS: (_IN_INTEGERS, np.uint8),
    "ConvInteger with int8 weights": (_IN_INTEGERS, np.int8),
    "DQ and Conv": (_IN_FLOATS, np.int8),
}
# Those of ResNet-18: channels, and height and width.
SIZES = [(64, 56), (128, 28), (256, 14), (512, 7)]


def main(folder: Path) -> None:
    random, totals = np.random.default_rng(0), dict.fromkeys(FORMS, 0.0)
    for channels, size in SIZES:
        x = random.integers(0, 128, (1, channels, size, size), np.uint8)
        weight = random.integers(0, 64, (channels, channels, 3, 3))
        runs = {}
        for name, (body, dtype) in FORMS.items():
            model = onnx.parser.parse_model(
                f"""<ir_version: 10, opset_import: ["" : 21]>
                conv (uint8{list(x.shape)} x) => (float{list(x.shape)} y) <float scale = {{0.1}}>
                {{ {body} }}"""
            )
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(dtype), "w"))
            onnx.save(model, folder / "conv.onnx")
            runs[name] = on_stock(folder / "conv.onnx", x)
        for name, seconds in median_times(runs, seconds=3).items():
            totals[name] += seconds
    targets = Targets()
    for name in FORMS:
        if name != OURS:
            targets.at_least(f"speed of our form against {name}", totals[name] / totals[OURS], 1)
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
