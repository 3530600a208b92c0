"""Let a convolution with a float result take the steps up to the next Q, and so give codes.

It can then be part of a block, like a layer that onnxruntime has fused with its Q.
"""

import enum

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    only_use,
    operand,
    remove_if_unused,
    replace,
    scalar,
)
from qonnx_runtime._backends.cpu.row_quantizer import rounds_as_we_do
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.convolutions import to_first, to_last, transposed_from
from qonnx_runtime._backends.rewrites.matching import matches, next_step
from qonnx_runtime._backends.rewrites.merge import attribute_values
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, is_kernel

# As FloatSteps in custom_ops/jobs/convolution.h has them.
_Kind = enum.IntEnum("_Kind", "Mul Div Add Max Min HardSigmoid HardSwish", start=0)
_MOST_STEPS = 8
_Steps = list[tuple[_Kind, np.ndarray | float]]


def fuse_float_steps(graph: ir.Graph) -> None:
    """IntegerConvToFloat -> [steps on each value] -> Q -> [Table]"""
    for layer in graph:
        if is_kernel(layer, "IntegerConvToFloat") and rounds_as_we_do():
            _Walk(layer).fuse()


class _Walk:
    def __init__(self, layer: ir.Node) -> None:
        weights = constant(layer.inputs[1])
        assert weights is not None
        self._layer, self._channels, self._rank = layer, len(weights), weights.ndim
        # How far it has got, and whether the channels are last there.
        self._value, self._is_last = layer.outputs[0], False

    def fuse(self) -> None:
        steps: _Steps = []
        while (node := self._next()) is not None and (own := self._steps_of(node)):
            steps, self._value = steps + own, node.outputs[0]
        if not matches(node, "QuantizeLinear") or node.inputs[0] is not self._value:
            return
        step, zero, dtype = scalar(node.inputs[1]), scalar(operand(node, 2)), node.outputs[0].dtype
        if not step or zero is None or len(steps) >= _MOST_STEPS:
            return
        steps, self._value = [*steps, (_Kind.Div, step)], node.outputs[0]
        if dtype == ir.DataType.UINT16 and is_kernel(as_bytes := self._next(), "WordBytes"):
            replace(as_bytes.outputs[0], self._kernel(steps, IDENTITY, y_zero=zero, gives_words=1))
        elif dtype == ir.DataType.UINT8:
            table, lookup = IDENTITY, self._next()
            if is_kernel(lookup, "Table") and lookup.outputs[0].dtype == dtype:
                table, self._value = np.asarray(constant(lookup.inputs[1])), lookup.outputs[0]
                self._next()
            self._hand_on(self._kernel(steps, table, y_zero=zero))

    def _next(self) -> ir.Node | None:
        """The only reader, past a Transpose that puts the channels last."""
        node = next_step(self._value) if only_use(self._value) else None
        if node and not self._is_last and transposed_from(node.outputs[0], to_last(self._rank)):
            self._value, self._is_last = node.outputs[0], True
            return self._next()
        return node

    def _steps_of(self, node: ir.Node) -> _Steps:
        """Empty unless the kernel can take that node."""
        if is_kernel(node, "HardSigmoid", "HardSwish"):
            return [(_Kind[node.op_type], 0)]
        if matches(node, "Relu"):
            return [(_Kind.Max, 0)]
        if matches(node, "Clip"):
            kinds = (_Kind.Max, _Kind.Min)
            pairs = [(k, v) for k, v in zip(kinds, node.inputs[1:], strict=False) if v is not None]
        elif matches(node, "Mul", "Add", "Div"):
            is_swapped = node.op_type != "Div" and node.inputs[1] is self._value
            pairs = [(_Kind[node.op_type], node.inputs[not is_swapped])]  # type: ignore[list-item]
        else:
            return []
        numbers = [(kind, self._for_each_channel(value)) for kind, value in pairs]
        found: _Steps = [(kind, array) for kind, array in numbers if array is not None]
        return found if len(found) == len(pairs) else []

    def _for_each_channel(self, value: ir.Value) -> np.ndarray | None:
        if (array := constant(value)) is None or array.ndim > self._rank:
            return None
        shape = (1,) * (self._rank - array.ndim) + array.shape
        is_right = array.size == shape[-1 if self._is_last else 1] in (1, self._channels)
        return array.ravel() if is_right and np.isfinite(array).all() else None

    def _kernel(self, steps: _Steps, table: np.ndarray, **own: float) -> ir.Value:
        layer, builder = self._layer, Builder(self._layer, str(self._layer.name))
        rows = [*map(constant, layer.inputs[2:]), *(numbers for _, numbers in steps)]
        constants: dict[str, np.ndarray] = {
            "numbers": np.array([np.full(self._channels, row) for row in rows], np.float32),
            "no_bias": np.zeros(0, np.int32),
            "table": table,
        }
        inputs = [*layer.inputs[:2], *(builder.constant(*each) for each in constants.items())]
        attributes = attribute_values(layer) | own | {"steps": [int(kind) for kind, _ in steps]}
        codes = builder.node(
            "codes", "IntegerConv", inputs, KERNEL_DOMAIN, has_steps=1, **attributes
        )
        codes.type = ir.TensorType(ir.DataType.UINT8)
        return codes

    def _hand_on(self, pixels: ir.Value) -> None:
        if self._is_last:
            return replace(self._value, pixels)
        builder = Builder(self._layer, str(self._layer.name))
        planes = builder.node("planes", "Transpose", [pixels], perm=to_first(self._rank))
        replace(self._value, planes)
        for reader in planes.consumers():
            if is_kernel(reader, "IntegerConvToFloat") and reader.attributes.get_int(
                "channels_first"
            ):
                reader.replace_input_with(0, pixels)
                reader.attributes["channels_first"] = ir.AttrInt64("channels_first", 0)
        remove_if_unused(planes.producer())  # type: ignore[arg-type]
