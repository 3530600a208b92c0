"""Write a small float file as text, quantize it, and compare the two."""

import numpy as np
import onnx

from helpers import run_stock
from qonnx_runtime import quantize_onnx


def parsed(text, opset=17, **shapes):
    """Each keyword is a weight's shape, or a constant itself."""
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model, random = onnx.parser.parse_model(header + text), np.random.default_rng(0)
    for name, shape in shapes.items():
        if isinstance(shape, tuple):
            shape = random.standard_normal(shape, "f") * np.float32(
                (shape[0] / np.prod(shape)) ** 0.5
            )
        model.graph.initializer.append(onnx.numpy_helper.from_array(shape, name))
    return model


def quantized(model, batches=None, **options):
    return quantize_onnx(model, batches, verbose=False, **options)


def assert_close(result, model, *inputs, error=0.06):
    for got, wanted in zip(
        run_stock(result.model, *inputs), run_stock(model, *inputs), strict=True
    ):
        assert got.shape == wanted.shape
        assert np.linalg.norm(got - wanted) < error * np.linalg.norm(wanted)
