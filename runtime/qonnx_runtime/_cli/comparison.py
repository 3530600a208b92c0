"""The SQNR of each layer, between a float file and a quantized one."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.formats.loading import ModelSource, load_model
from qonnx_core.graph.edits import constant, is_op, only_consumer
from qonnx_core.graph.functions import inline_functions
from qonnx_core.graph.interface import describe_inputs
from qonnx_core.graph.layers import listed_layers
from qonnx_core.targets.qonnx_reading import as_standard
from qonnx_runtime._session.inputs import bind
from qonnx_runtime._stock import run_exposing

_AFTER_A_LAYER = (
    *("Add", "Sub", "Mul", "Div", "Cast", "BatchNormalization", "Relu", "Clip", "Floor", "Round"),
    "QuantizeLinear",
)
_SAMPLE = 2**12
# For equal tensors, since JSON has no infinity.
_MOST_DECIBELS = 200.0


def compare_models(
    plain: ModelSource, quantized: ModelSource, inputs: Sequence[np.ndarray]
) -> list[dict[str, str | float | None]]:
    """Each layer's result is paired with the float tensor of its shape that is most like it."""
    models = load_model(plain), as_standard(load_model(quantized))
    for model in models:
        inline_functions(model)
    graph = models[1].graph
    results = {
        layer.name: _results(layer.node)
        for layer in listed_layers(graph)
        if layer.node.graph is graph
    }
    everything = [node.outputs[0] for node in models[0].graph if not is_op(node, "Constant")]
    expected, actual = (
        run_exposing(model, bind(describe_inputs(model), inputs, {}), exposed)
        for model, exposed in zip(
            models, (everything, [v for own in results.values() for v in own]), strict=True
        )
    )
    outputs = [expected[v] for v in models[0].graph.outputs], [actual[v] for v in graph.outputs]
    if [y.shape for y in outputs[0]] != [y.shape for y in outputs[1]]:
        raise QonnxError("The two files give outputs of other shapes. Pass two forms of one model.")

    floats = [y for y in expected.values() if isinstance(y, np.ndarray) and y.dtype.kind == "f"]
    rows: list[dict[str, str | float | None]] = []
    for name, values in results.items():
        y = next((actual[v] for v in reversed(values) if actual[v].dtype.kind == "f"), None)
        alike = [x for x in floats if y is not None and x.shape == y.shape]
        if y is None or not alike:
            rows.append({"name": name, "decibels": None})
            continue
        picks = np.random.default_rng(0).integers(y.size, size=_SAMPLE)
        closest = max(alike, key=lambda x: _decibels(x.flat[picks], y.flat[picks]) or -np.inf)
        rows.append({"name": name, "decibels": _decibels(closest, y)})
    for value, *pair in zip(graph.outputs, *outputs, strict=True):
        rows.append({"name": str(value.name), "decibels": _decibels(*pair)})
    return rows


def _results(layer: ir.Node) -> list[ir.Value]:
    """Its own, and what that becomes up to the end of its quantizer."""
    values = [layer.outputs[0]]
    while (node := only_consumer(values[-1])) and is_op(node, *_AFTER_A_LAYER, "DequantizeLinear"):
        if (
            node.op_type != "Mul"
            and sum(v is not None and constant(v) is None for v in node.inputs) > 1
        ):
            break
        values.append(node.outputs[0])
        if is_op(node, "DequantizeLinear"):
            break
    return values


def _decibels(expected: np.ndarray, actual: np.ndarray) -> float | None:
    expected = expected.astype(np.float64)
    with np.errstate(all="ignore"):
        ratio = 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())
    return min(float(ratio), _MOST_DECIBELS) if ratio > -np.inf else None
