"""The one matcher for a layer, in any graph: float, QDQ, or as onnxruntime has fused it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    constant,
    first_input,
    is_op,
    only_consumer,
    operand,
    producer,
    scalar,
)
from qonnx_core.graph.traits import Trait, carried_inputs, origin
from qonnx_core.scheme.saturation import INT16_MAX, Hazard, largest_pairs, overflows_on_arm

FLOAT_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
INTEGER_LAYERS = (
    *("QLinearConv", "QLinearMatMul", "QGemm"),
    *("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"),
)
# It takes floats, and weights in blocks. At this `accuracy_level` it rounds the floats to int8.
BLOCK_PRODUCT, INTEGER_LEVEL = "MatMulNBits", 4
# The places of the weight and of its zero point, for the layers that can saturate.
WEIGHT_PLACES = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (3, 5)),
    **dict.fromkeys(("MatMulInteger", "DynamicQuantizeMatMul"), (1, 3)),
    "MatMulIntegerToFloat": (1, 5),
}


@dataclass(frozen=True)
class Layer:
    """A convolution or a matrix product, in float or in integers, and the quantizers around it."""

    node: ir.Node
    # The DQ nodes that give its operands, and the Q that takes its result.
    source: ir.Node | None
    weight: ir.Node | None
    target: ir.Node | None

    @property
    def name(self) -> str:
        return self.node.name or str(self.node.outputs[0].name)

    @property
    def transpose(self) -> ir.Node | None:
        """The node through which it reads its weight, if there is one."""
        return producer(self.node.inputs[1], "Transpose")

    @property
    def channel_axis(self) -> int:
        """Where the output channels lie in the weight as it is stored, before any Transpose."""
        if is_op(self.node, "ConvTranspose") and self.node.attributes.get_int("group", 1) == 1:
            return 1
        outputs_first = "Conv" in self.node.op_type or bool(self.node.attributes.get_int("transB"))
        return int(outputs_first == (self.transpose is not None))

    @property
    def rows(self) -> np.ndarray | None:
        """The stored integers of its weight, with a row for each output channel."""
        node = self.node
        if node.op_type in WEIGHT_PLACES:
            codes = constant(node.inputs[WEIGHT_PLACES[node.op_type][0]])
        else:
            codes = None if self.weight is None else _stored_codes(first_input(self.weight))
        if codes is None or codes.ndim < 2:
            return None
        if self.channel_axis == 0 or is_op(node, "ConvTranspose"):
            codes = np.moveaxis(codes, self.channel_axis, 0)
            return codes.reshape(len(codes), -1)
        return codes.swapaxes(-1, -2).reshape(-1, codes.shape[-2])

    @property
    def accumulator_scale(self) -> np.ndarray | None:
        """The real value of 1 in its int32 sums."""
        if self.source is None or self.weight is None:
            return None
        x, weight = constant(self.source.inputs[1]), constant(self.weight.inputs[1])
        return None if x is None or weight is None or x.size > 1 else np.abs(x * weight).ravel()

    def hazards(self, among: Hazard, if_signed: bool = False) -> Hazard:
        """Where its sums can overflow 16 bits, if it runs in integers.

        `if_signed` asks what they would be with its uint8 weights stored as int8.
        """
        if not among or (rows := self.rows) is None:
            return Hazard.NONE
        if if_signed:
            rows = (rows ^ np.uint8(128)).view(np.int8)
        if rows.dtype != np.int8:
            return Hazard.NONE
        is_depthwise = 1 < self.node.attributes.get_int("group", 1) == len(rows)
        arm = among & (Hazard.ARM_DEPTHWISE if is_depthwise else Hazard.ARM_DENSE)
        if arm and not overflows_on_arm(rows):
            arm = Hazard.NONE
        if is_depthwise or Hazard.X86 not in among:
            return arm
        largest_sum = self._largest_input() * int(largest_pairs(rows).max(initial=0))
        return arm | Hazard.X86 if largest_sum > INT16_MAX + 1 else arm

    def bias_overflows(self) -> bool:
        bias, accumulator_scale = operand(self.node, 2), self.accumulator_scale
        if accumulator_scale is None or not is_op(self.node, "Conv", "Gemm"):
            return False
        if (stored := producer(bias, "DequantizeLinear")) is not None:
            # Half of int32 belongs to the sum of products.
            codes = constant(stored.inputs[0])
            return codes is not None and bool((np.abs(codes.astype(float)) > 1.01 * 2**30).any())
        floats = constant(bias)
        return floats is not None and bool(
            (np.abs(floats.ravel()) >= 2.0**31 * accumulator_scale).any()
        )

    def _largest_input(self) -> int:
        codes = _before_moves(first_input(self.source or self.node))
        while (node := _made_by(codes, "QuantizeLinear", "DequantizeLinear")) is not None:
            if node.op_type == "QuantizeLinear" and not _repeats(node):
                break
            codes = _before_moves(first_input(node))
        clip = producer(first_input(node) if node else codes, "Clip")
        max_code = None if clip is None else scalar(operand(clip, 2))
        if node is not None:
            # Floats that are clipped to whole numbers before a Q with scale 1.
            return int(max_code) if max_code and _parameters(node) == (1, 0) else 255
        return 255 if max_code is None or codes.dtype == ir.DataType.INT8 else int(max_code)


def _made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """As `producer`, but onnxruntime's private operators count too."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def _parameters(node: ir.Node) -> tuple[float | None, float | None]:
    return scalar(node.inputs[1]), 0 if operand(node, 2) is None else scalar(node.inputs[2])


def _before_moves(value: ir.Value) -> ir.Value:
    """Also before any padding with zeros."""
    while padded := carried_inputs(producer(value := origin(value, Trait.SELECTS, "Cast"), "Pad")):
        (value,) = padded
    return value


def _repeats(quantize: ir.Node) -> bool:
    """Whether it only gives back the codes of a DQ before it."""
    node = producer(_before_moves(first_input(quantize)), "DequantizeLinear")
    return node is not None and _parameters(node) == _parameters(quantize)


def _ends_in_a_repeat(move: ir.Node) -> bool:
    after = only_consumer(move.outputs[0])
    return after is not None and is_op(after, "QuantizeLinear") and _repeats(after)


def _stored_codes(value: ir.Value) -> np.ndarray | None:
    """Also where the file rounds float weights by itself."""
    while (node := producer(value, "Clip", "Cast", "Identity")) is not None:
        value = first_input(node)
    if (move := producer(value, "Transpose", "Reshape", "Pad", "Slice")) is not None:
        return _moved_codes(move)
    if (quantize := producer(value, "QuantizeLinear")) is None:
        return constant(value)
    floats, scale, zero = (constant(operand(quantize, index)) for index in range(3))
    if floats is None or scale is None or zero is None or zero.dtype.kind not in "iu":
        return None
    shape = -1, *[1] * (floats.ndim - 1 - quantize.attributes.get_int("axis", 1) % floats.ndim)
    limits = np.iinfo(zero.dtype)
    codes = np.rint(floats / scale.reshape(shape)) + zero.reshape(shape)
    return codes.clip(limits.min, limits.max).astype(zero.dtype)


def _moved_codes(move: ir.Node) -> np.ndarray | None:
    """As for a tied weight, or that of a sub-pixel convolution. None for any other form."""
    codes = _stored_codes(first_input(move))
    operands = [array for value in move.inputs[1:] if (array := constant(value)) is not None]
    if codes is None or len(operands) < len(move.inputs) - 1:
        return None
    match move.op_type, operands:
        case "Transpose", []:
            return codes.transpose(move.attributes.get_ints("perm"))
        case "Reshape", [shape] if shape.prod() == codes.size:
            return codes.reshape(shape)
        case "Pad", [pads, zero] if pads.size == 2 * codes.ndim and pads.min() >= 0:
            is_constant = move.attributes.get_string("mode", "constant") == "constant"
            widths = pads.reshape(2, -1).T
            return np.pad(codes, widths, constant_values=zero.item()) if is_constant else None
        case "Slice", [starts, ends, axes, steps]:
            for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
                codes = codes.take(np.arange(codes.shape[axis])[slice(*bounds)], axis)
            return codes
    return None


def suits_sub_pixel_form(strides: Sequence[int], dilations: Sequence[int], groups: int) -> bool:
    """Whether such a transposed convolution can be a Conv and a DepthToSpace."""
    return len(strides) == 2 and strides[0] == strides[1] and {*dilations, groups} == {1}


def has_sub_pixel_form(node: ir.Node) -> bool:
    """The same for any node."""
    if not is_op(node, "ConvTranspose") or "output_shape" in node.attributes:
        return False
    get, weight = node.attributes, node.inputs[1]
    assert weight is not None
    ones = [1] * (len(weight.shape or ()) - 2)
    return get.get_string("auto_pad", "NOTSET") == "NOTSET" and suits_sub_pixel_form(
        get.get_ints("strides", ones), get.get_ints("dilations", ones), get.get_int("group", 1)
    )


def rounds_in_blocks(node: ir.Node) -> bool:
    level = node.attributes.get_int("accuracy_level") if node.op_type == BLOCK_PRODUCT else 0
    return level == INTEGER_LEVEL


def find_layers(graph: ir.Graph) -> list[Layer]:
    return [layer for node in graph.all_nodes() if (layer := match_layer(node)) is not None]


def listed_layers(graph: ir.Graph) -> list[Layer]:
    """As users count them: one on 16-bit codes once, without its product of the high bytes.

    The convolution of ones that corrects an offset's borders is none either.
    """
    return [
        layer
        for layer in find_layers(graph)
        if not (gives_high_sums(layer.node) or _reads_ones(layer.node))
    ]


def _reads_ones(node: ir.Node) -> bool:
    expand = producer(node.inputs[0], "Expand")
    return expand is not None and scalar(expand.inputs[0]) == 1


def gives_high_sums(node: ir.Node) -> bool:
    shift = only_consumer(node.outputs[0]) if is_op(node, "ConvInteger", "MatMulInteger") else None
    return shift is not None and is_op(shift, "Mul") and scalar(shift.inputs[1]) == 256


def match_layer(node: ir.Node) -> Layer | None:
    if node.op_type not in (*FLOAT_LAYERS, *INTEGER_LAYERS, BLOCK_PRODUCT):
        return None
    weight = node.inputs[1]
    if (transpose := producer(weight, "Transpose")) is not None:
        weight = first_input(transpose)
    after = only_consumer(node.outputs[0])
    if after is not None and is_op(after, "Relu", "Clip"):
        after = only_consumer(after.outputs[0])
    target = after if after is not None and is_op(after, "QuantizeLinear") else None
    source = producer(node.inputs[0], "DequantizeLinear")
    return Layer(node, source, producer(weight, "DequantizeLinear"), target)


def layer_before(value: ir.Value) -> Layer | None:
    """The layer whose result `value` is, after any steps on that result alone."""
    is_interleaved = False
    while (node := value.producer()) is not None:
        if (layer := match_layer(node)) is not None:
            return layer
        data = [v for v in node.inputs if v is not None and constant(v) is None]
        if len(data) != 1 or (node.op_type == "DequantizeLinear" and not is_interleaved):
            break
        # A sub-pixel convolution rounds first, and then moves and crops its codes. An NPU's layer
        # rounds first, and then clips.
        is_interleaved = is_op(node, "DepthToSpace", "Slice", "Max", "Min") and _ends_in_a_repeat(
            node
        )
        value = data[0]
    return None
