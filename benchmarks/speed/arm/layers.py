"""Single layers from codes to codes with the channels last, as inside a network."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from qdq import Qdq


def _on_image(channels: int, side: int, body: Callable[[Qdq, str], str]) -> onnx.ModelProto:
    g = Qdq()
    codes = g.op("Transpose", g.input(1, side, side, channels, dtype=np.uint8), perm=[0, 3, 1, 2])
    result = g.op("QuantizeLinear", body(g, g.dequantized(codes)), 0.04, np.uint8(120))
    return g.model(g.op("Transpose", result, perm=[0, 2, 3, 1]), dtype=np.uint8)


def nothing() -> onnx.ModelProto:
    g = Qdq()
    return g.model(g.op("Identity", g.input(1, dtype=np.uint8)), dtype=np.uint8)


def _layer(g: Qdq, x: str, inputs: int, outputs: int, size: int, stride=1, group=1) -> str:
    options = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": group}
    return g.layer("Conv", x, outputs, inputs // group, size, size, largest=127, **options)


def _conv(side: int, inputs: int, *sizes: int) -> onnx.ModelProto:
    return _on_image(inputs, side, lambda g, x: _layer(g, x, inputs, *sizes))


def _stem(outputs: int, size: int) -> onnx.ModelProto:
    g = Qdq()
    y = _layer(g, g.quantized(g.input(1, 3, 112, 112)), 3, outputs, size, 2)
    codes = g.op("QuantizeLinear", y, 0.04, np.uint8(120))
    return g.model(g.op("Transpose", codes, perm=[0, 2, 3, 1]), dtype=np.uint8)


def _to_floats(side: int, channels: int) -> onnx.ModelProto:
    g = Qdq()
    weights = g.random.integers(1, 256, (channels, channels, 3, 3), np.uint8)
    x = g.input(1, channels, side, side, dtype=np.uint8)
    sums = g.op("ConvInteger", x, weights, np.uint8(120), np.uint8(128), pads=[1] * 4)
    return g.model(g.op("Mul", g.op("Cast", sums, to=onnx.TensorProto.FLOAT), 0.01))


def _linear(rows: int, depth: int, width: int) -> onnx.ModelProto:
    g = Qdq()
    x = g.dequantized(g.input(rows, depth, dtype=np.uint8))
    return g.model(g.layer("MatMul", x, depth, width, largest=127))


def _then(op: str, *sizes: int, takes_x: bool = False, **attributes) -> onnx.ModelProto:
    """After a small convolution, which shows onnxruntime that the channels are last."""

    def body(g: Qdq, x: str) -> str:
        y = g.quantized(_layer(g, x, 16, 16, 1))
        return g.op(op, y, *[x] * takes_x, *sizes, **attributes)

    return _on_image(16, 56, body)


LAYERS = {
    "1x1, 16 to 64 at 56x56": partial(_conv, 56, 16, 64, 1),
    "1x1, 72 to 24 at 56x56": partial(_conv, 56, 72, 24, 1),
    "1x1, 480 to 112 at 14x14": partial(_conv, 14, 480, 112, 1),
    "1x1, 960 to 240 on one pixel": partial(_conv, 1, 960, 240, 1),
    "3x3, 64 to 64 at 28x28": partial(_conv, 28, 64, 64, 3),
    "3x3, 256 to 256 at 7x7": partial(_conv, 7, 256, 256, 3),
    "3x3 to floats, 32 to 32 at 28x28": partial(_to_floats, 28, 32),
    "3x3 in groups of 16, 160 at 14x14": partial(_conv, 14, 160, 160, 3, 1, 10),
    "depthwise 3x3, 64 at 56x56": partial(_conv, 56, 64, 64, 3, 1, 64),
    "depthwise 3x3 by 2, 64 at 56x56": partial(_conv, 56, 64, 64, 3, 2, 64),
    "depthwise 3x3, 960 at 7x7": partial(_conv, 7, 960, 960, 3, 1, 960),
    "depthwise 5x5, 120 at 28x28": partial(_conv, 28, 120, 120, 5, 1, 120),
    "depthwise 5x5, 672 at 14x14": partial(_conv, 14, 672, 672, 5, 1, 672),
    "stem 3x3, from floats": partial(_stem, 32, 3),
    "stem 7x7, from floats": partial(_stem, 64, 7),
    "Linear, 384 to 1536 on 64 rows": partial(_linear, 64, 384, 1536),
    "Linear, 768 to 768 on one row": partial(_linear, 1, 768, 768),
    "1x1 alone": partial(_conv, 56, 16, 16, 1),
    "1x1 and a sum": partial(_then, "Add", takes_x=True),
    "1x1 and a product": partial(_then, "Mul", takes_x=True),
    "1x1 and a concatenation": partial(_then, "Concat", takes_x=True, axis=1),
    "1x1 and a global average": partial(_then, "GlobalAveragePool"),
    "1x1 and an average": partial(_then, "AveragePool", kernel_shape=[2, 2], strides=[2, 2]),
    "1x1 and a maximum": partial(_then, "MaxPool", kernel_shape=[3, 3], strides=[2, 2]),
}
