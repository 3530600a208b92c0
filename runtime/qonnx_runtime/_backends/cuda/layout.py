"""Keep images with the channels last from one layer to the next.

Each layer is first written between a pair of Transposes. Those after a layer then sink through
pointwise nodes, until they meet the next layer's and cancel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, replace
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_runtime._backends.rewrites.convolutions import THIN, to_first, to_last, transposed_from
from qonnx_runtime._backends.rewrites.matching import matches
from qonnx_runtime._backends.rewrites.substitute import is_kernel, substitute

_UNARY_KERNELS = ("Table", "QuantizeCodes", "HardSigmoid", "HardSwish", "Pact", "PactCodes")


def transposed(builder: Builder, value: ir.Value, order: Sequence[int]) -> ir.Value:
    result = builder.node("Transpose", "Transpose", [value], perm=list(order))
    _describe(result, value, order)
    return result


def _describe(result: ir.Value, like: ir.Value, order: Sequence[int]) -> None:
    result.type = like.type
    if like.shape is not None and len(like.shape) == len(order):
        result.shape = ir.Shape([like.shape[axis] for axis in order])


def substitute_channels_last(
    node: ir.Node,
    result: ir.Value,
    kernel: str,
    x: ir.Value,
    rank: int,
    constants: dict[str, np.ndarray],
    **attributes: Any,
) -> None:
    """Compute `result` by a kernel that takes and gives the channels last, named after `node`."""
    last = result.producer()
    assert last is not None
    builder = Builder(last, node.name or node.op_type)
    # Only until `substitute` replaces it.
    inner = builder.node("inner", "Identity", [transposed(builder, x, to_last(rank))])
    _describe(inner, result, to_last(rank))
    replace(result, transposed(builder, inner, to_first(rank)))
    stand_in = inner.producer()
    assert stand_in is not None
    stand_in.name = node.name
    substitute(inner, kernel, stand_in.inputs, constants, **attributes)


def sink_transposes(graph: ir.Graph) -> None:
    for node in graph:
        if matches(node, "Transpose"):
            _cancel(node)
        elif places := _data_places(node):
            _sink_through(node, places)


def _channels_last(value: ir.Value | None) -> tuple[ir.Value, int] | None:
    """The tensor from which `value` is transposed to channels first, and its rank."""
    for rank in (3, 4):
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
    if is_kernel(node, "IntegerAdd", "IntegerMul"):
        return (0, 1)
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        scale = constant(node.inputs[1])
        # Otherwise floats would be transposed in the place of bytes.
        goes_on = node.op_type == "QuantizeLinear" or any(
            map(_data_places, node.outputs[0].consumers())
        )
        is_plain = matches(node, node.op_type) and scale is not None and scale.size == 1
        return (0,) if is_plain and goes_on else ()
    if is_kernel(node, *_UNARY_KERNELS):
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
        inputs[place] = _followed(builder, value, rank)
    attributes: dict[str, Any] = dict(node.attributes)
    if matches(node, "Concat") or is_kernel(node, "Pact", "PactCodes"):
        attributes["axis"] = to_first(rank)[node.attributes["axis"].as_int() % rank]
    inner = builder.node("last", node.op_type, inputs, node.domain, **attributes)
    _describe(inner, node.outputs[0], to_last(rank))
    replace(node.outputs[0], transposed(builder, inner, to_first(rank)))
    moved = inner.producer()
    assert moved is not None
    moved.name = node.name


def _can_follow(value: ir.Value, rank: int) -> bool:
    if (array := constant(value)) is not None:
        return array.ndim <= rank
    return bool(_channels_last(value)) or (value.shape is not None and len(value.shape) == rank)


def _followed(builder: Builder, value: ir.Value, rank: int) -> ir.Value:
    if (array := constant(value)) is not None:
        if array.size == 1:
            return value
        full = array.reshape((1,) * (rank - array.ndim) + array.shape)
        return builder.constant("channels_last", full.transpose(to_last(rank)))
    found = _channels_last(value)
    return found[0] if found else transposed(builder, value, to_last(rank))


def drop_remaining_transposes(graph: ir.Graph) -> None:
    """A stem reads planes by itself, and an image of one pixel needs only a new shape."""
    for node in graph:
        if is_kernel(node, "IntegerConv") and node.attributes.get_int("group") == 1:
            weights = constant(node.inputs[1])
            assert weights is not None
            planes = transposed_from(first_input(node), to_last(weights.ndim))
            if planes is not None and weights.shape[1] < THIN:
                node.replace_input_with(0, planes)
                node.attributes.add(ir.AttrInt64("channels_first", 1))
        elif matches(node, "Transpose") and (shape := _same_bytes_shape(node)):
            builder = Builder(node, str(node.name))
            inputs = [node.inputs[0], builder.constant("shape", np.array(shape, np.int64))]
            replace(node.outputs[0], builder.node("Reshape", "Reshape", inputs))


def _same_bytes_shape(transpose: ir.Node) -> list[int] | None:
    shape, order = transpose.outputs[0].shape, list(transpose.attributes.get_ints("perm", ()))
    if shape is None or order[:1] != [0]:
        return None
    sizes = [size for size in shape[1:] if isinstance(size, int) and size > 0]
    is_flat = len(sizes) == len(shape) - 1 and sum(size > 1 for size in sizes) <= 1
    # 0 keeps the batch.
    return [0, *sizes] if is_flat else None
