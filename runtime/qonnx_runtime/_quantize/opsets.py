"""Move a float file to a newer opset, without changing what it computes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes import common

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.external_data import SMALLEST_EXTERNAL
from qonnx_core.graph.edits import Builder, constant, first_input, is_op, producer, replace
from qonnx_core.graph.randomness import seed_random_nodes
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._stock import NO_OPTIMIZATION, run_once

# It has DynamicQuantizeLinear.
FIRST_OPSET = 11
_UNKNOWN = "qonnx_unknown"
_COORDINATES = "coordinate_transformation_mode"


def at_opset(model: ir.Model, opset: int, example: Feeds | None) -> ir.Model:
    """A copy, unless it is that new already. The example shows whether the results have stayed."""
    if (own := model.opset_imports.setdefault("", opset)) >= opset:
        return model
    expected = None
    # Calibration says what is wrong with a batch.
    with suppress(QonnxError):
        expected = None if example is None else _run(model, example)
    try:
        converted = _converted(model.clone(), opset)
        is_same = expected is None or _agree(expected, _run(converted, example or {}))
    except (
        RuntimeError,
        QonnxError,
        onnx.shape_inference.InferenceError,
        onnx.version_converter.ConvertError,
    ) as error:
        raise QonnxError(f"ONNX cannot convert it from opset {own} ({brief(error)})") from error
    if not is_same:
        raise QonnxError(f"ONNX's conversion from opset {own} changes its results")
    return converted


def unwrap_softmaxes(graph: ir.Graph) -> None:
    """From before opset 13, the converter flattens each one's input. Along the last axis, that only
    hides attention from those that would fuse it."""
    for reshape in [node for node in graph if is_op(node, "Reshape")]:
        softmax = producer(reshape.inputs[0], "Softmax", "LogSoftmax")
        flatten = softmax and producer(softmax.inputs[0], "Flatten")
        sizes = producer(reshape.inputs[1], "Shape")
        if softmax is None or flatten is None or sizes is None or sizes.attributes.get_int("start"):
            continue
        x, axis = first_input(flatten), flatten.attributes.get_int("axis", 1)
        is_last = axis == -1 or (x.shape is not None and axis == len(x.shape) - 1)
        is_whole = sizes.inputs[0] is x and "end" not in sizes.attributes
        if is_last and is_whole and softmax.attributes.get_int("axis", -1) in (-1, 1):
            y = Builder(reshape, str(softmax.name)).op(softmax.op_type, x, axis=-1)
            replace(reshape.outputs[0], y)


@contextmanager
def without_unknown_operators(model: ir.Model) -> Iterator[None]:
    """onnxruntime has operators of its own in ONNX's domain, which ONNX's tools refuse."""
    for node in model.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, model.opset_imports[""]):
            node.domain, model.opset_imports[_UNKNOWN] = _UNKNOWN, 1
    try:
        yield
    finally:
        _restore_unknown(model)


def _restore_unknown(model: ir.Model) -> None:
    model.opset_imports.pop(_UNKNOWN, None)
    for node in model.graph.all_nodes():
        node.domain = "" if node.domain == _UNKNOWN else node.domain


def _converted(model: ir.Model, opset: int) -> ir.Model:
    # The converter takes one protobuf, so large weights pass through it as inputs.
    graph, large = model.graph, {}
    for name, value in list(graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.nbytes >= SMALLEST_EXTERNAL:
            large[name], value.const_value = tensor, None
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            graph.inputs.append(graph.initializers.pop(name))
    for node in graph.all_nodes():
        if is_op(node, "Resize"):
            _to_half_pixel(node)
    with without_unknown_operators(model):
        converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    _restore_unknown(converted)
    for value in converted.graph.inputs:
        if value.name in large:
            value.const_value = large[value.name]
            converted.graph.register_initializer(value)
    common.RemoveInitializersFromInputsPass()(converted)
    for node in list(converted.graph.all_nodes()):
        if is_op(node, "Resize") and model.opset_imports[""] < FIRST_OPSET:
            _keep_old_coordinates(node)
    oldest = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    converted.ir_version = max(converted.ir_version, oldest)
    common.NameFixPass()(converted)
    return converted


def _to_half_pixel(resize: ir.Node) -> None:
    """TensorFlow's coordinates lie half a pixel later, and opset 13 has dropped them."""
    get, later = (
        resize.attributes.get_string,
        {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"},
    )
    is_nearest = get(_COORDINATES) == "tf_half_pixel_for_nn" and get("mode", "nearest") == "nearest"
    if is_nearest and (rounding := later.get(get("nearest_mode", "round_prefer_floor"))):
        resize.attributes.add(ir.AttrString(_COORDINATES, "half_pixel"))
        resize.attributes.add(ir.AttrString("nearest_mode", rounding))


def _keep_old_coordinates(resize: ir.Node) -> None:
    resize.attributes.add(ir.AttrString(_COORDINATES, "asymmetric"))
    resize.attributes.add(ir.AttrString("nearest_mode", "floor"))
    is_nearest, scales = (
        resize.attributes.get_string("mode", "nearest") == "nearest",
        constant(resize.inputs[2]),
    )
    if is_nearest and (scales is None or (scales < 1).any()):
        _shrink_apart(resize)


def _shrink_apart(resize: ir.Node) -> None:
    """Before opset 11, an axis that shrinks takes the later pixel, and others the earlier."""
    builder, x = Builder(resize, str(resize.name)), resize.inputs[0]
    limits = [resize.inputs[2], builder.constant("one", np.float32(1))]
    for op_type, rounding in (("Min", "ceil"), ("Max", "floor")):
        inputs = [x, resize.inputs[1], builder.node(op_type, op_type, limits)]
        settings = {**resize.attributes, "nearest_mode": rounding}
        x = builder.node(rounding, "Resize", inputs, "", **settings)
    assert x is not None
    x.name = resize.outputs[0].name
    replace(resize.outputs[0], x)


def _run(model: ir.Model, example: Feeds) -> list[np.ndarray]:
    seed_random_nodes(model := model.clone())
    results = run_once(
        model, example, graph_optimization_level=NO_OPTIMIZATION, log_severity_level=3
    ).values()
    return [y for y in results if isinstance(y, np.ndarray) and y.dtype.kind in "fiub"]


def _agree(expected: list[np.ndarray], actual: list[np.ndarray]) -> bool:
    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        size = np.abs(a.astype(float)).max(where=np.isfinite(a), initial=0)
        return a.shape == b.shape and np.allclose(a, b, 0, 1e-3 * size, equal_nan=True)

    return all(map(is_close, expected, actual))
