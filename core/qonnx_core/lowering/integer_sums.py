"""Write a layer with integer inputs and weights, but a float result, which needs no quantizer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, is_op, replace
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.placeholders import FunctionCall, activation_after, get_placeholder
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
    # For codes of up to 16 bits, their high bytes. The others are then the low ones.
    high: "Codes | None" = None


def codes_on_grid(layer: FoldedLayer, grid: Grid) -> Codes:
    assert grid.zero_point is not None
    builder = Builder(layer.node, f"{layer.node.name}.input")
    scale = builder.constant("scale", grid.level_scale)
    zero_point = builder.constant("zero_point", np.array(grid.zero_point, grid.code_type))
    # onnxruntime cancels this Q against the DQ before it.
    inputs = [first_input(layer.node), scale, zero_point]
    codes = builder.node("QuantizeLinear", "QuantizeLinear", inputs)
    if grid.max_code <= 255:
        return Codes(codes, scale, zero_point, grid.max_code)

    def byte(role: str, x: ir.Value, zero: int, max_code: int, high: Codes | None = None) -> Codes:
        cast = builder.node(role, "Cast", [x], to=ir.DataType.UINT8)
        return Codes(cast, scale, builder.constant("zero_point", np.uint8(zero)), max_code, high)

    # A Cast from floats drops the fraction, and one between integers the higher bits.
    floats = builder.node("floats", "Cast", [codes], to=ir.DataType.FLOAT)
    shifted = builder.node("Mul", "Mul", [floats, builder.constant("shift", np.float32(1 / 256))])
    high = byte("high", shifted, grid.zero_point // 256, grid.max_code // 256)
    return byte("low", codes, grid.zero_point % 256, 255, high)


def suits_integer_sums(layer: FoldedLayer, weight: IntegerWeight, grid: Grid | None = None) -> bool:
    """All these kernels sum in int32. `grid` is the input's, if that has more than 8 bits."""
    below = (grid.zero_point or 0) if grid else 255
    above = grid.max_code - below if grid else 255
    signs = np.array([weight.rows.clip(min=0).sum(1), -weight.rows.clip(max=0).sum(1)], float)
    if not weight.suits_integer_kernels or (above * signs + below * signs[::-1]).max() >= 2**31:
        return False
    # ConvInteger takes groups one at a time. That pays only where the next layer needs 16 bits,
    # so that `Session` can keep both in one block.
    is_dense = layer.node.attributes.get_int("group", 1) == 1
    return is_dense or (grid is None and is_op(layer.node, "Conv") and _ends_in_words(layer.result))


def _ends_in_words(value: ir.Value) -> bool:
    """Whether a quantizer of more than 8 bits follows, after any activation."""
    while (found := activation_after(value)) is None:
        # The branches of a swish meet again.
        step = next(iter(value.consumers()), None)
        if step is None or not (
            has_trait(step, Trait.POINTWISE) or get_placeholder(step, FunctionCall)
        ):
            return False
        value = step.outputs[0]
    return found.grid.max_code > 255


def write_integer_sums(
    layer: FoldedLayer,
    weight: IntegerWeight,
    x: Codes,
    store: WeightStore,
    shift: ir.Value | None = None,
) -> None:
    """`shift` is added to the result."""
    node, quantizer = layer.node, layer.quantized_weight
    assert quantizer is not None
    builder, is_conv = Builder(node, str(node.name)), "Conv" in node.op_type
    # onnxruntime has no fast ConvInteger for int8 weights.
    unsigned = (
        is_conv
        or weight.zero_points is not None
        or store.needs_unsigned(quantizer, weight, x.max_code)
    )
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
        zeros = np.asarray(
            zero_point if weight.zero_points is None else zero_point + weight.zero_points
        )
        inputs = [
            x.codes,
            stored,
            x.zero_point,
            builder.constant("zero_point", zeros.astype(dtype)),
        ]
        return builder.node(op_type, op_type, inputs, **attributes)

    sums = product(x)
    if x.high is not None:
        operands = [product(x.high), builder.constant("shift", np.int32(256))]
        sums = builder.node("Sum", "Add", [builder.node("Shifted", "Mul", operands), sums])
    if (known := constant(x.scale)) is not None:
        scale = per_channel("scale", weight.scale * known)
    else:
        scale = builder.node("scales", "Mul", [x.scale, per_channel("scale", weight.scale)])
    floats = builder.node("Cast", "Cast", [sums], to=ir.DataType.FLOAT)
    result = builder.node("Mul", "Mul", [floats, scale])
    if layer.bias.any():
        result = builder.node("Add", "Add", [result, per_channel("bias", layer.bias)])
    if shift is not None:
        result = builder.node("shifted", "Add", [result, shift])
    replace(layer.result, result if phases is None else phases.to_pixels(result))
