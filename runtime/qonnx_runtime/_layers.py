"""Read the layers of any QDQ graph, and learn which kernel onnxruntime gives each node."""

import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import (
    constant,
    first_input,
    is_op,
    only_consumer,
    operand,
    producer,
    scalar,
)
from qonnx_runtime._ort import optimize

FLOAT_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
INTEGER_LAYERS = (
    *("QLinearConv", "QLinearMatMul", "QGemm"),
    *("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"),
)
_MOVES = ("Reshape", "Flatten", "Transpose", "MaxPool", "Squeeze", "Unsqueeze", "Cast", "Identity")
_INT16_MAX = 32767


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    # The DQ nodes that give its operands, and the Q that takes its result.
    source: ir.Node | None
    weight: ir.Node | None
    target: ir.Node | None

    @property
    def name(self) -> str:
        return self.node.name or str(self.node.outputs[0].name)

    @property
    def rows(self) -> np.ndarray | None:
        """The stored integers of its weight, with a row for each output channel."""
        node = self.node
        if is_op(node, "QLinearConv", "QLinearMatMul", "MatMulInteger"):
            codes = constant(node.inputs[1 if node.op_type == "MatMulInteger" else 3])
        else:
            codes = None if self.weight is None else _stored_codes(first_input(self.weight))
        if codes is None or codes.ndim < 2:
            return None
        is_flipped = producer(node.inputs[1], "Transpose") is not None
        outputs_first = "Conv" in node.op_type or bool(node.attributes.get_int("transB"))
        return codes.reshape(len(codes), -1) if outputs_first != is_flipped else codes.T

    @property
    def unit(self) -> np.ndarray | None:
        """What one step of its integer sums is worth."""
        if self.source is None or self.weight is None:
            return None
        x, weight = constant(self.source.inputs[1]), constant(self.weight.inputs[1])
        return None if x is None or weight is None or x.size > 1 else np.abs(x * weight).ravel()

    def could_saturate(self) -> bool:
        """On x86 without VNNI, if it runs in integers."""
        rows, groups = self.rows, self.node.attributes.get_int("group", 1)
        is_depthwise = rows is not None and 1 < groups == len(rows)
        if rows is None or rows.dtype != np.int8 or is_depthwise:
            return False
        ordered = np.sort(rows.astype(np.int32), axis=1)
        pairs = ordered[:, -2:].clip(min=0).sum(axis=1), -ordered[:, :2].clip(max=0).sum(axis=1)
        return self._largest_input() * int(np.max(pairs)) > _INT16_MAX + 1

    def bias_overflows(self) -> bool:
        bias, unit = operand(self.node, 2), self.unit
        if unit is None or not is_op(self.node, "Conv", "Gemm"):
            return False
        if (stored := producer(bias, "DequantizeLinear")) is not None:
            # Half of int32 belongs to the sum of products.
            codes = constant(stored.inputs[0])
            return codes is not None and bool((np.abs(codes.astype(float)) > 1.01 * 2**30).any())
        floats = constant(bias)
        return floats is not None and bool((np.abs(floats.ravel()) >= 2.0**31 * unit).any())

    def _largest_input(self) -> int:
        codes: ir.Value | None = first_input(self.source or self.node)
        while (node := producer(codes, *_MOVES, "QuantizeLinear", "DequantizeLinear")) is not None:
            if node.op_type == "QuantizeLinear" and not _repeats(node):
                break
            codes = first_input(node)
        clip = producer(first_input(node) if node else codes, "Clip")
        top = None if clip is None else scalar(operand(clip, 2))
        if node is not None:
            # Floats that are clipped to whole numbers before a Q with scale 1.
            return int(top) if top and _parameters(node) == (1, 0) else 255
        return 255 if top is None or codes is None or codes.dtype == ir.DataType.INT8 else int(top)


def _parameters(node: ir.Node) -> tuple[float | None, float | None]:
    return scalar(node.inputs[1]), 0 if operand(node, 2) is None else scalar(node.inputs[2])


def _repeats(quantize: ir.Node) -> bool:
    """Whether it only gives back the codes of a DQ before it."""
    node: ir.Node | None = quantize
    while node is not None and node.op_type != "DequantizeLinear":
        node = producer(first_input(node), *_MOVES, "DequantizeLinear")
    return node is not None and _parameters(node) == _parameters(quantize)


def _stored_codes(value: ir.Value) -> np.ndarray | None:
    """Also where the file rounds float weights by itself."""
    while (node := producer(value, "Clip", "Cast", "Identity")) is not None:
        value = first_input(node)
    if (quantize := producer(value, "QuantizeLinear")) is None:
        return constant(value)
    floats, scale, zero = (constant(operand(quantize, index)) for index in range(3))
    if floats is None or scale is None or zero is None or zero.dtype.kind not in "iu":
        return None
    shape = -1, *[1] * (floats.ndim - 1 - quantize.attributes.get_int("axis", 1) % floats.ndim)
    limits = np.iinfo(zero.dtype)
    codes = np.rint(floats / scale.reshape(shape)) + zero.reshape(shape)
    return codes.clip(limits.min, limits.max).astype(zero.dtype)


def find_layers(graph: ir.Graph) -> list[Layer]:
    return [
        _layer(node) for node in graph.all_nodes() if node.op_type in FLOAT_LAYERS + INTEGER_LAYERS
    ]


def _layer(node: ir.Node) -> Layer:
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
    while (node := value.producer()) is not None:
        if node.op_type in FLOAT_LAYERS + INTEGER_LAYERS:
            return _layer(node)
        data = [v for v in node.inputs if v is not None and constant(v) is None]
        if len(data) != 1 or node.op_type == "DequantizeLinear":
            break
        value = data[0]
    return None


def kernels_of(model: ir.Model) -> dict[ir.Node, str]:
    """For each node that onnxruntime keeps or fuses, the operator that it becomes on this CPU."""
    nodes = list(model.graph.all_nodes())
    names = [node.name for node in nodes]
    try:
        # A fused node takes the name of the one at its heart.
        for index, node in enumerate(nodes):
            node.name = f"<{index}>"
        optimized = optimize(model)
    finally:
        for node, name in zip(nodes, names, strict=True):
            node.name = name
    kernels: dict[ir.Node, str] = {}
    for node in optimized.graph.all_nodes():
        for index in re.findall(r"<(\d+)>", node.name or "")[:1]:
            original = nodes[int(index)]
            if original not in kernels or node.op_type.startswith(("Q", "MatMul")):
                kernels[original] = node.op_type
    return kernels
