"""Write a layer with integer inputs and weights, but a float result, which needs no quantizer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, replace
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.sub_pixel import SubPixelForm
from qonnx_core.lowering.weight_store import Form, WeightStore, squeezed
from qonnx_core.scheme.grid import Grid


@dataclass(frozen=True)
class Codes:
    """A layer's input as uint8, with a scale and a zero point that may be computed."""

    codes: ir.Value
    scale: ir.Value
    zero_point: ir.Value
    max_code: int


def codes_on_grid(layer: FoldedLayer, grid: Grid) -> Codes:
    builder = Builder(layer.node, f"{layer.node.name}.input")
    scale = builder.constant("scale", grid.level_scale)
    zero_point = builder.constant("zero_point", np.array(grid.zero_point, np.uint8))
    # onnxruntime cancels this Q against the DQ before it.
    inputs = [first_input(layer.node), scale, zero_point]
    codes = builder.node("QuantizeLinear", "QuantizeLinear", inputs)
    return Codes(codes, scale, zero_point, grid.max_code)


def suits_integer_sums(layer: FoldedLayer, weight: IntegerWeight) -> bool:
    """ConvInteger takes groups one at a time, and all these kernels sum in int32."""
    largest_sum = 255 * int(np.abs(weight.rows).sum(axis=1).max())
    is_grouped = layer.node.attributes.get_int("group", 1) != 1
    return weight.suits_integer_kernels and not is_grouped and largest_sum < 2**31


def write_integer_sums(
    layer: FoldedLayer, weight: IntegerWeight, x: Codes, store: WeightStore
) -> None:
    node, quantizer = layer.node, layer.quantized_weight
    assert quantizer is not None
    builder, is_conv = Builder(node, str(node.name)), "Conv" in node.op_type
    # onnxruntime has no fast ConvInteger for int8 weights.
    unsigned = is_conv or store.needs_unsigned(quantizer, weight, x.max_code)
    form = Form.UNSIGNED if unsigned else Form.CODES
    stored = store.add(node, quantizer, weight, form, transposed=not is_conv and layer.axis == 0)
    dtype, zero_point = weight.container(unsigned)
    op_type = "ConvInteger" if is_conv else "MatMulInteger"
    attributes: dict[str, Any] = {**node.attributes} if is_conv else {}
    phases = SubPixelForm(node, weight.codes.shape) if node.op_type == "ConvTranspose" else None
    if phases is not None:
        stored, attributes = phases.weight(stored, dtype(zero_point)), phases.attributes
    inputs = [x.codes, stored, x.zero_point, builder.constant("zero_point", dtype(zero_point))]
    sums = builder.node(op_type, op_type, inputs, **attributes)

    def per_channel(role: str, array: np.ndarray) -> ir.Value:
        array = array if phases is None else phases.for_each_phase(array)
        shaped = array.astype(np.float32).reshape(-1, *[1] * (weight.codes.ndim - 2))
        return builder.constant(role, squeezed(shaped))

    if (known := constant(x.scale)) is not None:
        scale = per_channel("scale", weight.scale * known)
    else:
        scale = builder.node("scales", "Mul", [x.scale, per_channel("scale", weight.scale)])
    result = builder.node("Cast", "Cast", [sums], to=ir.DataType.FLOAT)
    result = builder.node("Mul", "Mul", [result, scale])
    if layer.bias.any():
        result = builder.node("Add", "Add", [result, per_channel("bias", layer.bias)])
    replace(layer.result, result if phases is None else phases.to_pixels(result))
