"""Keep images with the channels last from one layer to the next.

Each layer is first written between a pair of Transposes. Those after a layer then sink through
pointwise nodes, until they meet the next layer's and cancel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, replace
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import reordered, transposed
from qonnx_runtime._backends.fusions.convolutions import THIN
from qonnx_runtime._backends.layers.windows import to_first, to_last, transposed_from
from qonnx_runtime._backends.matching.forms import maker, matches
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion

_UNARY_KERNELS = ("Table", "QuantizeCodes", "HardSigmoid", "HardSwish", "Pact", "PactCodes")


def sink_transposes(graph: ir.Graph, _: Backend) -> None:
    for node in graph:
        if matches(node, "Transpose"):
            _cancel(node)
        elif places := _data_places(node):
            _sink_through(node, places)


def _channels_last(value: ir.Value | None) -> tuple[ir.Value, int] | None:
    """The tensor from which `value` is transposed to channels first, and its rank."""
    for rank in (3, 4, 5):
        if value is not None and (source := transposed_from(value, to_first(rank))):
            return source, rank
    return None


def _cancel(node: ir.Node) -> None:
    found, result = _channels_last(node.inputs[0]), node.outputs[0]
    order = list(node.attributes.get_ints("perm", ()))
    if found and order == to_last(found[1]) and not result.is_graph_output():
        result.shape = found[0].shape or result.shape
        replace(result, found[0])


def _data_places(node: ir.Node) -> Sequence[int]:
    """The inputs whose layout the result takes, or none if the node depends on the layout."""
    if matches(node, "IntegerAdd", "IntegerMul"):
        return (0, 1)
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        scale = constant(node.inputs[1])
        # Otherwise floats would be transposed in the place of bytes.
        goes_on = node.op_type == "QuantizeLinear" or any(
            map(_data_places, node.outputs[0].consumers())
        )
        is_plain = matches(node, node.op_type) and scale is not None and scale.size == 1
        return (0,) if is_plain and goes_on else ()
    if matches(node, *_UNARY_KERNELS):
        return (0,)
    if matches(node, "Concat") or (not node.domain and has_trait(node, Trait.POINTWISE)):
        return [place for place, value in enumerate(node.inputs) if value is not None]
    return ()


def _sink_through(node: ir.Node, places: Sequence[int]) -> None:
    ranks = {found[1] for place in places if (found := _channels_last(node.inputs[place]))}
    if len(ranks) != 1:
        return
    rank = ranks.pop()
    data = {place: value for place in places if (value := node.inputs[place]) is not None}
    if not all(_can_follow(value, rank) for value in data.values()):
        return
    builder = Builder(node, node.name or node.op_type)
    inputs = list(node.inputs)
    for place, value in data.items():
        inputs[place] = _followed(node, value, rank)
    attributes: dict[str, Any] = dict(node.attributes)
    if matches(node, "Concat", "Pact", "PactCodes"):
        attributes["axis"] = to_first(rank)[node.attributes["axis"].as_int() % rank]
    inner = builder.node("last", node.op_type, inputs, node.domain, **attributes)
    inner.type, inner.shape = node.outputs[0].type, reordered(node.outputs[0].shape, to_last(rank))
    replace(node.outputs[0], transposed(node, inner, to_first(rank)))
    maker(inner).name = node.name


def _can_follow(value: ir.Value, rank: int) -> bool:
    if (array := constant(value)) is not None:
        return array.ndim <= rank
    return bool(_channels_last(value)) or (value.shape is not None and len(value.shape) == rank)


def _followed(node: ir.Node, value: ir.Value, rank: int) -> ir.Value:
    if (array := constant(value)) is not None:
        if array.size == 1:
            return value
        full = array.reshape((1,) * (rank - array.ndim) + array.shape)
        return Builder(node, str(node.name)).constant(
            "channels_last", full.transpose(to_last(rank))
        )
    found = _channels_last(value)
    return found[0] if found else transposed(node, value, to_last(rank))


@fusion(Op("DynamicConv", "x", Const("weights")))
def read_pixels(found: Match, _: Backend) -> None:
    """The GEMM gathers planes a byte at a time, which is worth a Transpose of the codes."""
    node, weights = found.node, found.array("weights")
    channels = weights.shape[1] * node.attributes.get_int("group", 1)
    if node.attributes.get_int("channels_first") and channels >= THIN:
        node.replace_input_with(0, transposed(node, found["x"], to_last(weights.ndim)))
        node.attributes.add(ir.AttrInt64("channels_first", 0))


@fusion(Op("Transpose", "x"))
def flat_transposes(found: Match, _: Backend) -> None:
    """An image of one pixel needs only a new shape."""
    shape, order = found.result.shape, list(found.node.attributes.get_ints("perm", ()))
    if shape is None or order[:1] != [0]:
        return
    sizes = [size for size in shape[1:] if isinstance(size, int) and size > 0]
    if len(sizes) == len(shape) - 1 and sum(size > 1 for size in sizes) <= 1:
        builder = Builder(found.node, str(found.node.name))
        # 0 keeps the batch.
        inputs = [found["x"], builder.constant("shape", np.array([0, *sizes], np.int64))]
        replace(found.result, builder.node("Reshape", "Reshape", inputs))
