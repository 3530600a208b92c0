"""Write a layer with integer inputs and weights, but a float result, which needs no quantizer."""

from collections.abc import Sequence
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


def bytes_on_grid(layer: FoldedLayer, grid: Grid) -> list[Codes]:
    """Codes of up to 16 bits as their high and their low bytes, whose results add up."""
    assert grid.zero_point is not None
    builder = Builder(layer.node, f"{layer.node.name}.input")

    def step(op_type: str, x: ir.Value, number: float | np.ndarray) -> ir.Value:
        return builder.node(op_type, op_type, [x, builder.constant("number", np.float32(number))])

    def part(role: str, x: ir.Value, scale: np.ndarray, zero_point: int, max_code: int) -> Codes:
        codes = builder.node(role, "Cast", [x], to=ir.DataType.UINT8)
        numbers = builder.constant("scale", scale), builder.constant("zero", np.uint8(zero_point))
        return Codes(codes, *numbers, max_code)

    # The input lies on the grid, so half a step more is safe to cut off.
    steps = step("Mul", first_input(layer.node), 1 / grid.level_scale)
    codes = builder.node(
        "Cast", "Cast", [step("Add", steps, grid.zero_point + 0.5)], to=ir.DataType.INT32
    )
    high = step("Mul", builder.node("Floats", "Cast", [codes], to=ir.DataType.FLOAT), 1 / 256)
    zero_high, zero_low = divmod(grid.zero_point, 256)
    return [
        part("high", high, grid.level_scale * np.float32(256), zero_high, grid.max_code // 256),
        # A Cast between integers drops the higher bits.
        part("low", codes, grid.level_scale, zero_low, 255),
    ]


def suits_integer_sums(layer: FoldedLayer, weight: IntegerWeight) -> bool:
    """ConvInteger takes groups one at a time, and all these kernels sum in int32."""
    largest_sum = 255 * int(np.abs(weight.rows).sum(axis=1).max())
    is_grouped = layer.node.attributes.get_int("group", 1) != 1
    return weight.suits_integer_kernels and not is_grouped and largest_sum < 2**31


def write_integer_sums(
    layer: FoldedLayer, weight: IntegerWeight, parts: Sequence[Codes], store: WeightStore
) -> None:
    """The layer's input is the sum of the parts."""
    node, quantizer = layer.node, layer.quantized_weight
    assert quantizer is not None
    builder, is_conv = Builder(node, str(node.name)), "Conv" in node.op_type
    # onnxruntime has no fast ConvInteger for int8 weights.
    unsigned = is_conv or store.needs_unsigned(quantizer, weight, max(x.max_code for x in parts))
    form = Form.UNSIGNED if unsigned else Form.CODES
    stored = store.add(node, quantizer, weight, form, transposed=not is_conv and layer.axis == 0)
    dtype, zero_point = weight.container(unsigned)
    op_type = "ConvInteger" if is_conv else "MatMulInteger"
    attributes: dict[str, Any] = {**node.attributes} if is_conv else {}
    phases = SubPixelForm(node, weight.codes.shape) if node.op_type == "ConvTranspose" else None
    if phases is not None:
        stored, attributes = phases.weight(stored, dtype(zero_point)), phases.attributes

    def per_channel(role: str, array: np.ndarray) -> ir.Value:
        array = array if phases is None else phases.for_each_phase(array)
        shaped = array.astype(np.float32).reshape(-1, *[1] * (weight.codes.ndim - 2))
        return builder.constant(role, squeezed(shaped))

    def product(x: Codes) -> ir.Value:
        inputs = [x.codes, stored, x.zero_point, builder.constant("zero_point", dtype(zero_point))]
        sums = builder.node(op_type, op_type, inputs, **attributes)
        if (known := constant(x.scale)) is not None:
            scale = per_channel("scale", weight.scale * known)
        else:
            scale = builder.node("scales", "Mul", [x.scale, per_channel("scale", weight.scale)])
        floats = builder.node("Cast", "Cast", [sums], to=ir.DataType.FLOAT)
        return builder.node("Mul", "Mul", [floats, scale])

    result = product(parts[0])
    if layer.bias.any():
        result = builder.node("Add", "Add", [result, per_channel("bias", layer.bias)])
    for part in parts[1:]:
        result = builder.node("Sum", "Add", [result, product(part)])
    replace(layer.result, result if phases is None else phases.to_pixels(result))
