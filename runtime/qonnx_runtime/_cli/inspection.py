"""Which layers of a file run in integers, and why each other one does not."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qonnx_core.errors import QonnxError
from qonnx_core.formats.loading import ModelSource, load_model, require_source
from qonnx_core.formats.manifest import Manifest
from qonnx_core.formats.soundness import check_numbers
from qonnx_core.graph.edits import constant, first_input, is_op, only_consumer, operand, producer
from qonnx_core.graph.functions import inline_functions
from qonnx_core.graph.layers import INTEGER_LAYERS, Layer, find_layers
from qonnx_core.targets.registry import DEFAULT
from qonnx_core.targets.target import Target
from qonnx_runtime._stock import kernels_of

_BYTES = (np.int8, np.uint8)


def inspect_model(source: ModelSource, target: Target = DEFAULT) -> dict[str, Any]:
    model = require_source(load_model(source))
    inline_functions(model)
    check_numbers(model)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    kernels, rows = kernels_of(model), []
    for layer in find_layers(model.graph):
        operator = layer.node.op_type
        kernel = kernels.get(layer.node, operator)
        is_integer = kernel in INTEGER_LAYERS
        reason = "" if is_integer else _why_float(layer, kernel)
        row = {"name": layer.name, "operator": operator, "kernel": kernel}
        rows.append({**row, "integer": is_integer, "reason": reason})
    return {
        "layers": rows,
        "warnings": [*_other_target(model, target), *target.saturation_warnings(model.graph)],
        "target": target.name,
        "violations": [{"node": node, "reason": why} for node, why in target.violations(model)],
    }


def _other_target(model: ir.Model, target: Target) -> list[str]:
    try:
        manifest = Manifest.read(model)
    except QonnxError as error:
        return [f"The file's own target is not known. {error}"]
    if manifest is None or manifest.target == target.name:
        return []
    return [f"The file was written for {manifest.target}, and this is about {target.name}."]


def _why_float(layer: Layer, kernel: str) -> str:
    node = layer.node
    if is_op(node, "ConvTranspose"):
        return "onnxruntime has no integer kernel for it"
    if kernel == "MatMulNBits":
        return "its input is float; onnxruntime quantizes that by itself, which changes the results"
    if layer.source is None:
        return f"its input is float, from {_maker(first_input(node))}, and not from a DQ"
    if layer.weight is None:
        weight = node.inputs[1]
        if weight is not None and constant(weight) is None:
            return f"its second operand is from {_maker(weight)}, and not from a DQ"
        return "its weight is float"
    for role, quantizer in (
        ("input", layer.source),
        ("weight", layer.weight),
        ("result", layer.target),
    ):
        if quantizer is not None and (reason := _unsuited(role, quantizer)):
            return reason
    if layer.target is None and is_op(node, "Conv"):
        after = only_consumer(node.outputs[0])
        goes = "to several places, or out" if after is None else f"to {after.op_type}"
        return f"its result goes {goes}, and not straight to a Q"
    if operand(node, 2) is not None and producer(node.inputs[2], "DequantizeLinear") is None:
        return "its bias is float"
    return "onnxruntime's optimizer does not fuse this pattern"


def _unsuited(role: str, quantizer: ir.Node) -> str:
    scale, zero = constant(quantizer.inputs[1]), constant(operand(quantizer, 2))
    if quantizer.attributes.get_int("block_size"):
        return f"its {role} is quantized in blocks"
    if zero is not None and zero.dtype not in _BYTES:
        return f"its {role} is {zero.dtype}, and the kernels take 8 bits"
    if role != "weight" and (scale is None or scale.size > 1):
        return (
            f"its {role} has {'a computed scale' if scale is None else 'a scale for each channel'}"
        )
    if zero is not None and (zero != zero.flat[0]).any():
        return f"the zero points of its {role} differ between channels"
    return ""


def _maker(value: ir.Value) -> str:
    node = value.producer()
    return "the model's input" if node is None else node.op_type
