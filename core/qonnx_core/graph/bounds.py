"""Bound each float tensor of a QDQ graph by interval arithmetic, which needs no data."""

import itertools
import math

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from qonnx_core.graph.edits import constant, first_input, is_op, operand, producer
from qonnx_core.graph.traits import Trait, has_trait

Interval = tuple[float, float]
ANY: Interval = (-math.inf, math.inf)
# Each result lies between some of the first input's values and zero.
_AVERAGES = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "GatherElements")
# A function of one value is evaluated at this many, which finds a dip such as GELU's.
_SAMPLES = 1025


class Bounds:
    """`reached` is what a tensor can hold, and `felt` the part that its readers tell apart."""

    def __init__(self, graph: ir.Graph, opset: int) -> None:
        self._opset = opset
        self._reached: dict[ir.Value, Interval] = {}
        self._felt: dict[ir.Value, Interval] = {}
        for node in graph:
            with np.errstate(all="ignore"):
                low, high = self._forward(node)
            self._reached |= dict.fromkeys(node.outputs, (low, high) if low <= high else ANY)
        for node in reversed(graph):
            for value in filter(None, node.inputs):
                self._felt[value] = _union(self._backward(node, value), self._felt.get(value))

    def reached(self, value: ir.Value | None) -> Interval:
        if (array := constant(value)) is not None:
            return (float(array.min()), float(array.max())) if array.size else (0, 0)
        if value is None or value.dtype == ir.DataType.BOOL:
            return (0, 1) if value else ANY
        if value.is_graph_input() and value.dtype and value.dtype.is_integer():
            return (0, 1) if "mask" in str(value.name).lower() else ANY
        return self._reached.get(value, ANY)

    def felt(self, value: ir.Value) -> Interval:
        return ANY if value.is_graph_output() else self._felt.get(value, ANY)

    def needed(self, value: ir.Value) -> Interval:
        """Clipping `value` to this changes no output."""
        low, high = np.clip(self.reached(value), *self.felt(value)).tolist()
        return low, high

    def _forward(self, node: ir.Node) -> Interval:
        if node.domain or not node.inputs:
            return ANY
        x = low, high = self.reached(node.inputs[0])
        if is_op(node, "DequantizeLinear"):
            return self._dequantized(node)
        if is_op(node, "Concat", "Where"):
            parts = node.inputs[is_op(node, "Where") :]
            return min(self.reached(v)[0] for v in parts), max(self.reached(v)[1] for v in parts)
        if has_trait(node, Trait.SELECTS) or is_op(node, "Cast"):
            return x
        if is_op(node, "Resize") and node.attributes.get_string("mode") == "linear":
            return x
        if is_op(node, *_AVERAGES):
            return min(low, 0), max(high, 0)
        if is_op(node, "Pad"):
            return _union(x, self.reached(fill) if (fill := operand(node, 2)) else (0, 0))
        if is_op(node, "Softmax"):
            return 0, 1
        if is_op(node, "ReduceSum") and (count := _ratio(first_input(node), node.outputs[0])):
            return low * count, high * count
        if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul"):
            return self._product(node)
        if node.op_type.endswith("Normalization"):
            return self._normalized(node)
        return self._pointwise(node) if has_trait(node, Trait.POINTWISE) else ANY

    def _dequantized(self, node: ir.Node) -> Interval:
        if (values := weight_values(node.outputs[0])) is not None:
            return float(values.min()), float(values.max())
        quantize = producer(first_input(node), "QuantizeLinear")
        return ANY if quantize is None else _within_a_step(node, self.reached(quantize.inputs[0]))

    def _pointwise(self, node: ir.Node) -> Interval:
        if node.outputs[0].dtype != ir.DataType.FLOAT or is_op(node, "QuantizeLinear"):
            return ANY
        spans = {v: self.reached(v) for v in node.inputs if v is not None}
        if is_op(node, "Div", "Reciprocal") and not math.prod(self.reached(node.inputs[-1])) > 0:
            return ANY
        if is_op(node, "Sin", "Cos"):
            return -1, 1
        if any(v.dtype != ir.DataType.FLOAT for v in spans):
            spans = {v: span for v, span in spans.items() if constant(v) is None}
        open_ends = [v for v, (low, high) in spans.items() if low < high]
        samples = [_samples(spans[v], _SAMPLES if len(open_ends) == 1 else 2) for v in open_ends]
        feeds = {
            v: constant(v) if v not in spans else np.float32(spans[v][0])
            for v in filter(None, node.inputs)
        }
        corners = np.array([*itertools.product(*samples)], np.float32)
        feeds |= dict(zip(open_ends, corners.T, strict=False))
        evaluator = ReferenceEvaluator(ir.to_proto(node), {"": self._opset})
        types = {str(v.name): np.asarray(array) for v, array in feeds.items()}
        try:
            results = np.ravel(evaluator.run(None, types)[0])  # type: ignore[index]
        except Exception:
            return ANY
        results = results[~np.isnan(results)]
        return (float(results.min()), float(results.max())) if results.size else ANY

    def _product(self, node: ir.Node) -> Interval:
        a, b = node.inputs[:2]
        assert a is not None
        low, high = min(self.reached(a)[0], 0), max(self.reached(a)[1], 0)
        bias = _union(self.reached(operand(node, 2)), (0, 0)) if operand(node, 2) else (0, 0)
        if (weight := weight_values(b)) is not None and weight.ndim > 1:
            is_first = is_op(node, "Conv") or bool(node.attributes.get_int("transB"))
            axis = 0 if is_first else -1 if is_op(node, "MatMul") else 1
            rows = np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)
            up, down = rows.clip(min=0).sum(1), rows.clip(max=0).sum(1)
            ends = (up * low + down * high).min(), (up * high + down * low).max()
        elif is_op(node, "MatMul") and a.shape is not None and isinstance(a.shape[-1], int):
            terms = np.outer((low, high), self.reached(b))
            # The weights of a softmax add up to one.
            count = 1 if producer(unrounded(a), "Softmax") else a.shape[-1]
            ends = count * terms.min(), count * terms.max()
        else:
            return ANY
        return float(ends[0] + bias[0]), float(ends[1] + bias[1])

    def _normalized(self, node: ir.Node) -> Interval:
        arrays = [weight_values(operand(node, place)) for place in range(1, 5)]
        gain, shift, mean, variance = (np.zeros(1) if a is None else a for a in arrays)
        shape = first_input(node).shape
        if arrays[0] is None or shape is None or not shape.is_static():
            return ANY
        if is_op(node, "BatchNormalization"):
            gain = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            ends = [(end - mean) * gain + shift for end in self.reached(node.inputs[0])]
            return float(np.min(ends)), float(np.max(ends))
        if not is_op(node, "LayerNormalization"):
            return ANY
        # One of n values lies at most the root of n deviations from their mean.
        count = math.prod(shape.numpy()[node.attributes.get_int("axis", -1) :])
        reach = np.abs(gain) * math.sqrt(count)
        return float((shift - reach).min()), float((shift + reach).max())

    def _backward(self, node: ir.Node, value: ir.Value) -> Interval:
        low, high = felt = self.felt(node.outputs[0])
        if is_op(node, "DequantizeLinear"):
            return felt
        if is_op(node, "QuantizeLinear"):
            return _within_a_step(node, felt)
        is_first = value is node.inputs[0]
        selects = has_trait(node, Trait.SELECTS) and len(node.outputs) == 1
        if is_op(node, "Concat") or (is_first and (selects or is_op(node, "Pad"))):
            return felt
        if is_op(node, "Relu"):
            return max(low, 0), max(high, 0)
        if is_op(node, "Clip") and is_first:
            floor, ceiling = (self.reached(operand(node, place)) for place in (1, 2))
            low, high = np.clip(felt, floor[0], ceiling[1]).tolist()
            return low, high
        if len(set(node.inputs)) != 2 or len(node.inputs) != 2:
            return ANY
        least, most = self.reached(node.inputs[is_first])
        if is_op(node, "Add"):
            return low - most, high - least
        if is_op(node, "Sub"):
            return (low + least, high + most) if is_first else (least - high, most - low)
        if (
            is_op(node, "Mul") or (is_op(node, "Div") and is_first)
        ) and 0 < least <= most < math.inf:
            ends = np.outer(felt, np.array([least, most]) ** (-1 if is_op(node, "Mul") else 1))
            return float(ends.min()), float(ends.max())
        return ANY


def _within_a_step(node: ir.Node, span: Interval) -> Interval:
    """`span` on the other side of a Q or a DQ, which rounds by up to half a step and clips."""
    scale, zero = constant(node.inputs[1]), constant(operand(node, 2))
    if scale is None or zero is None or zero.dtype.kind not in "iu":
        return ANY
    limits, zero, half = np.iinfo(zero.dtype), zero.astype(np.float64), float(scale.max()) / 2
    levels = ((limits.min - zero) * scale).min(), ((limits.max - zero) * scale).max()
    low, high = np.clip((span[0] - half, span[1] + half), *levels).tolist()
    return low, high


def unrounded(value: ir.Value) -> ir.Value:
    while node := producer(value, "QuantizeLinear", "DequantizeLinear"):
        value = first_input(node)
    return value


def weight_values(value: ir.Value | None) -> np.ndarray | None:
    """A constant, or what a DQ without blocks makes of one."""
    if (node := producer(value, "DequantizeLinear")) is None:
        return constant(value)
    codes, scale, zero = (constant(operand(node, place)) for place in range(3))
    if codes is None or scale is None or node.attributes.get_int("block_size"):
        return None
    shape = [1] * codes.ndim
    if scale.size > 1:
        shape[node.attributes.get_int("axis", 1)] = -1
    steps = codes.astype(np.float32) - (0 if zero is None else zero.astype("f").reshape(shape))
    return steps * scale.reshape(shape)


def _samples(span: Interval, count: int) -> np.ndarray:
    """They crowd around zero, where activation functions bend."""
    if count == 2:
        return np.array(span)
    first, last = np.arcsinh(np.nan_to_num(np.array(span, np.float32)).astype(np.float64))
    return np.r_[span, np.clip(0, *span), np.sinh(np.linspace(first, last, count)).clip(*span)]


def _ratio(a: ir.Value, b: ir.Value) -> int:
    """Of their sizes, or 0."""
    if a.shape is None or b.shape is None or not (a.shape.is_static() and b.shape.is_static()):
        return 0
    return math.prod(a.shape.numpy()) // max(math.prod(b.shape.numpy()), 1)


def _union(a: Interval, b: Interval | None) -> Interval:
    return a if b is None else (min(a[0], b[0]), max(a[1], b[1]))
