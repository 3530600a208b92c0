"""Translate attention where PyTorch's own translation is slow or wrong.

It transposes and scales all keys, and a model repeats them for each group of queries. At one new
token, those copies take longer than the products. So a step reads its cache once, where it lies.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor, fx

from qonnx_torch._export.capture.rounding import operator_of
from qonnx_torch._support.symbolic import expression_of
from qonnx_torch._support.torch_internals import argument_names

aten = torch.ops.aten
# Its annotations give each Constant every type, which no other operator accepts.
op: Any = opset18
_ATTENTION = aten.scaled_dot_product_attention.default
_WHOLE = 2**63 - 1


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """A node's target. Keys and values may have fewer heads than queries."""
    return _ATTENTION(q, k, v, mask, scale=scale, enable_gqa=True)


def attend_in_place(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if node.args[2:] in ((0, _WHOLE), (), (None, None)):
            node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        given = _arguments(node)
        q, k, v = given["query"], given["key"], given["value"]
        if given.get("is_causal") or given.get("dropout_p") or not all(map(_has_heads, (q, k, v))):
            continue
        if _shape(shared_k := _unrepeated(k))[1] == _shape(shared_v := _unrepeated(v))[1]:
            k, v = shared_k, shared_v
        if _shape(k)[1] != _shape(v)[1] or _shape(q)[1] % _shape(k)[1]:
            continue
        scale = given.get("scale")
        scale = 1 / math.sqrt(_shape(q)[3]) if scale is None else scale
        if isinstance(scale, int | float):
            node.target, node.kwargs = attend, {}
            node.args = q, k, v, given.get("attn_mask"), float(scale)
    graph.eliminate_dead_code()


def hide_masked_keys(graph: ir.Graph) -> None:
    """PyTorch gives zeros for a query that sees no key, as in padding on the left.

    Its translation turns NaN into those zeros. But it fills a boolean mask with the lowest finite
    number, so that such a query gets the mean of all values instead. With a float mask, NaN stays.
    """
    for node in list(graph):
        if (source := node.meta.get("node")) is None or source.target is not _ATTENTION:
            continue
        if node.op_type == "Where":
            _fill_with_infinity(graph, node)
        elif node.op_type == "Softmax":
            mask = _arguments(source).get("attn_mask")
            if mask is not None and mask.meta["val"].dtype == torch.float32:
                _zero_for_nan(graph, node)


def _fill_with_infinity(graph: ir.Graph, where: ir.Node) -> None:
    fill = ir.convenience.get_const_tensor(where.inputs[2])  # type: ignore[arg-type]
    if fill is not None and fill.size == 1 and fill.numpy().item() == fill.dtype.min:
        lowest = ir.tensor(np.full_like(fill.numpy(), -np.inf))
        graph.insert_before(where, constant := ir.node("Constant", [], {"value": lowest}))
        where.replace_input_with(2, constant.outputs[0])


def _zero_for_nan(graph: ir.Graph, softmax: ir.Node) -> None:
    (weights,) = softmax.outputs
    readers = list(weights.uses())
    is_nan, zero = ir.node("IsNaN", [weights]), ir.node("Constant", [], {"value_float": 0.0})
    where = ir.node("Where", [*is_nan.outputs, *zero.outputs, weights])
    graph.insert_after(softmax, [is_nan, zero, where])
    for reader, place in readers:
        reader.replace_input_with(place, where.outputs[0])


def _arguments(attention: fx.Node) -> dict[str, Any]:
    return dict(zip(argument_names(_ATTENTION), attention.args, strict=False)) | attention.kwargs


def _shape(node: fx.Node) -> list[Any]:
    return [expression_of(size) for size in node.meta["val"].shape]


def _has_heads(node: fx.Node) -> bool:
    shape, is_float32 = _shape(node), node.meta["val"].dtype == torch.float32
    return is_float32 and len(shape) == 4 and shape[1].is_number and shape[3].is_number


def _unrepeated(node: fx.Node) -> fx.Node:
    """`x`, if this is `x[:, :, None].expand(b, h, groups, n, d).reshape(b, h * groups, n, d)`."""
    chain = [node]
    for kinds in ((aten.reshape, aten.view, aten._unsafe_view), (aten.expand,), (aten.unsqueeze,)):
        while operator_of(source := chain[-1]) is aten.clone:
            chain[-1] = source.all_input_nodes[0]
        if operator_of(source) not in kinds:
            return node
        chain.append(source.all_input_nodes[0])
    merged, expanded, spread, plain = map(_shape, chain)
    if len(plain) != 4 or len(expanded) != 5:
        return node
    (b, h, n, d), groups = plain, expanded[2]
    wanted = [b, h * groups, n, d], [b, h, groups, n, d], [b, h, 1, n, d]
    return chain[-1] if (merged, expanded, spread) == wanted and h.is_number else node


def _translate(q: Any, k: Any, v: Any, mask: Any, scale: float) -> Any:
    heads, shared = q.shape[1], k.shape[1]

    def with_heads(x: Any, count: int) -> Any:
        """The queries that share their keys become rows of one product."""
        return x if heads == shared else op.Reshape(x, op.Constant(value_ints=[0, count, -1, 0]))

    scores = op.MatMul(with_heads(q, shared), op.Transpose(k, perm=[0, 1, 3, 2]))
    if scale != 1:
        scores = op.Mul(scores, op.Constant(value_float=scale))
    scores = with_heads(scores, heads)
    if mask is not None:
        if mask.dtype == ir.DataType.BOOL:
            mask = op.Where(mask, op.Constant(value_float=0.0), op.Constant(value_float=-math.inf))
        # The zeros of `hide_masked_keys`, without a second pass over the scores.
        best = op.ReduceMax(mask, op.Constant(value_ints=[-1]), keepdims=1)
        sees = op.Greater(best, op.Constant(value_float=-math.inf))
        scores = op.Add(scores, op.Where(sees, mask, op.Constant(value_float=0.0)))
    weights = with_heads(op.Softmax(scores, axis=-1), shared)
    result = with_heads(op.MatMul(weights, v), heads)
    return result if mask is None else op.Mul(result, op.Cast(sees, to=ir.DataType.FLOAT))


TRANSLATIONS = {attend: _translate}
