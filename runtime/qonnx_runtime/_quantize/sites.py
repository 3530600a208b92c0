"""A layer of the float file: where its tensors are, and how it reads them."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.algorithms.layer_input import LayerInput, Window, by_column
from qonnx_core.graph.edits import constant, first_input, is_op, only_consumer, operand
from qonnx_core.graph.layers import has_sub_pixel_form, match_layer
from qonnx_core.graph.traits import MICROSOFT
from qonnx_core.placement.graph import Weight

_RECURRENT = ("LSTM", "GRU", "RNN")
# Of onnxruntime's operators: the places of their weights, and the axis of the output channels.
_PRIVATE = {"Attention": ((1,), 1), "EmbedLayerNormalization": ((2, 3, 4), 0)}


@dataclass(frozen=True, eq=False)
class _Contents:
    array: np.ndarray

    def __hash__(self) -> int:
        return hash((self.array.shape, self.array[0].tobytes()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and np.array_equal(self.array, other.array)


@dataclass(frozen=True, eq=False)
class LayerSite:
    """Its nodes are those of the float graph. Copies of that have the same names."""

    node: ir.Node
    # As placement calls it.
    operator: str
    # Which input of the node the weight is, and which of its axes has the output channels.
    place: int
    axis: int
    # The node and the input that take its bias. After a MatMul, that is an Add.
    bias: tuple[ir.Node, int] | None = None

    @property
    def x(self) -> ir.Value:
        return first_input(self.node)

    @property
    def last_node(self) -> ir.Node:
        return self.node if self.bias is None else self.bias[0]

    @property
    def weight(self) -> np.ndarray:
        """With its output channels first."""
        array = constant(self.node.inputs[self.place])
        assert array is not None
        return np.moveaxis(array, self.axis, 0)

    def describe(self) -> Weight:
        shape, groups = self.weight.shape, self.node.attributes.get_int("group", 1)
        is_layer = self.operator in ("Conv", "Gemm", "MatMul")
        return Weight(
            identity=self._contents(),
            size=math.prod(shape),
            output_channels=shape[0],
            input_channels=shape[1] * groups if is_layer else 0,
            groups=groups,
            is_matrix=len(shape) == 2,
            takes_bias=self.bias is not None,
        )

    def _contents(self) -> Hashable:
        """A tied head read its table through a Transpose, which is a constant by now."""
        if self.operator not in ("Embedding", "Gemm", "MatMul"):
            return self.node.inputs[self.place]
        return _Contents(self.weight)

    def given(self, x: np.ndarray, weight: np.ndarray) -> LayerInput:
        if self.operator != "Conv":
            return LayerInput(x.reshape(-1, x.shape[-1]), weight)
        attributes, axes = self.node.attributes, weight.ndim - 2
        strides, dilations = (
            tuple(attributes.get_ints(n, [1] * axes)) for n in ("strides", "dilations")
        )
        pads = np.reshape(attributes.get_ints("pads", [0] * 2 * axes), (2, axes))
        if (padding := attributes.get_string("auto_pad", "NOTSET")).startswith("SAME"):
            sizes, spans = np.array(x.shape[2:]), (np.array(weight.shape[2:]) - 1) * dilations + 1
            total = ((sizes - 1) // strides * strides + spans - sizes).clip(min=0)
            before = total // 2 if padding == "SAME_UPPER" else total - total // 2
            pads = np.stack([before, total - before])
        pads[1] -= attributes.get_ints("output_padding", [0] * axes)
        sides, is_transposed = tuple(map(tuple, pads.T.tolist())), is_op(self.node, "ConvTranspose")
        return LayerInput(x, weight, Window(strides, dilations, sides, is_transposed))

    def divided(self, weight: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """By a factor for each input channel. `weight` has its output channels first."""
        groups = self.node.attributes.get_int("group", 1)
        columns = by_column(factors, groups, weight[0, 0].size)
        return (weight.reshape(groups, len(weight) // groups, -1) / columns).reshape(weight.shape)

    def along_channels(self, factors: np.ndarray) -> np.ndarray:
        """A factor for each input channel, shaped to broadcast against the input."""
        return factors.reshape(-1, *[1] * (self.weight.ndim - 2))


def sites_at(node: ir.Node) -> Iterator[LayerSite]:
    """One for each weight of `node` that can be quantized."""
    if is_op(node, *_RECURRENT):
        yield from (LayerSite(node, node.op_type, i, 1) for i in (1, 2) if _is_weight(node, i, 3))
    elif is_op(node, "Gather") and _is_weight(node, 0, 2) and not node.attributes.get_int("axis"):
        yield LayerSite(node, "Embedding", 0, 0)
    elif node.domain == MICROSOFT and node.op_type in _PRIVATE:
        places, axis = _PRIVATE[node.op_type]
        yield from (LayerSite(node, "Embedding", i, axis) for i in places if _is_weight(node, i, 2))
    elif node.domain or (layer := match_layer(node)) is None or why_float(node):
        return
    elif has_sub_pixel_form(node):
        yield LayerSite(node, "Conv", 1, 1, _bias_of(node))
    elif is_op(node, "ConvTranspose"):
        yield LayerSite(node, node.op_type, 1, 1)
    else:
        yield LayerSite(node, node.op_type, 1, layer.channel_axis, _bias_of(node))


def why_float(layer: ir.Node) -> str:
    """For a convolution or a product. Empty if it can be quantized."""
    weight = constant(layer.inputs[1])
    if weight is None:
        is_swapped = constant(first_input(layer)) is not None
        return "its constant is the first operand" if is_swapped else "it has no constant weight"
    if weight.dtype != np.float32 or not weight.size:
        return f"its weight is {weight.dtype}" if weight.size else "its weight is empty"
    if is_op(layer, "MatMul") and weight.ndim != 2:
        return "its weight is no matrix"
    if operand(layer, 2) is not None and constant(layer.inputs[2]) is None:
        return "its bias is computed"
    return "it transposes its input" if layer.attributes.get_int("transA") else ""


def _is_weight(node: ir.Node, place: int, rank: int) -> bool:
    array = constant(operand(node, place))
    return array is not None and array.dtype == np.float32 and array.ndim == rank and array.size > 0


def _bias_of(layer: ir.Node) -> tuple[ir.Node, int] | None:
    if not is_op(layer, "MatMul"):
        return (layer, 2) if layer.attributes.get_float("beta", 1.0) == 1 else None
    add, weight = only_consumer(layer.outputs[0]), constant(layer.inputs[1])
    if add is None or weight is None or not is_op(add, "Add"):
        return None
    place = int(add.inputs[0] is layer.outputs[0])
    bias = constant(add.inputs[place])
    return (add, place) if bias is not None and bias.shape == weight.shape[1:] else None
