"""Give softmax(scale * q k' + mask) v to the `Attention` kernel, in the layouts that it finds."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    scalar,
)
from qonnx_runtime._backends.cpu.layouts import untransposed
from qonnx_runtime._backends.inference.contents import numbers_in
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.rewrites.matching import made_by, matches, next_step
from qonnx_runtime._backends.rewrites.substitute import substitute, undo

_IN_ORDER, _SWAPPED = [0, 1, 2, 3], [0, 1, 3, 2]
_PRODUCTS = ("MatMul", "FusedMatMul")
# A Where is taken for a mask if its fill is this low.
_HIDING = -1e30


@dataclass
class _Scores:
    """scale * `value`, then each step of `masks`, an Add or a Where with the place of its mask."""

    value: ir.Value
    scale: float
    masks: list[tuple[ir.Node, int]]


def substitute_attention(graph: ir.Graph) -> None:
    for node in graph:
        if matches(node, "MatMul"):
            _substitute(node)


def unguarded(p: ir.Value) -> ir.Value | None:
    """The Softmax's result, if `p` is Where(IsNaN(that), 0, that), as PyTorch's exporter writes."""
    if (where := made_by(p, "Where")) is None:
        return None
    test, fill, p_ = made_by(where.inputs[0], "IsNaN"), constant(where.inputs[1]), where.inputs[2]
    # onnxruntime's Where need not keep the sign of -0, which a Softmax never gives.
    if test is None or fill is None or test.inputs[0] is not p_ or not made_by(p_, "Softmax"):
        return None
    is_zero = fill.dtype == np.float32 and fill.ndim <= 1 and fill.tobytes() == bytes(4)
    return p_ if is_zero else None


def _substitute(last: ir.Node) -> None:
    weights, v, y = first_input(last), last.inputs[1], last.outputs[0]
    if v is None or next_step(weights) is None or weights.dtype != ir.DataType.FLOAT:
        return
    grouped, shared = _before_regrouping(weights)
    p = unguarded(grouped) or grouped
    softmax = made_by(p, "Softmax")
    if softmax is None or softmax.attributes.get_int("axis") not in (-1, 3) or not _has_heads(p):
        return
    # Where something else reads the weights, they have to be computed anyway.
    if p.is_graph_output() or len(p.consumers()) != 1 + (p is not grouped):
        return
    if (scores := _read_scores(first_input(softmax))) is None:
        return
    products, heads = _before_regrouping(scores.value)
    first = products.producer()
    if not matches(first, *_PRODUCTS) or (k := first.inputs[1]) is None:
        return
    q, repeats = first_input(first), 1
    if shared or heads:
        # Queries that share their keys are rows of one product.
        (q, count), after = _before_regrouping(q), next_step(y)
        y = y if after is None else after.outputs[0]
        if not (shared and heads) or count != shared or _before_regrouping(y)[1] != heads:
            return
        counts = [(sizes_of(x) or (0, 0))[1:2] for x in (q, k, v)]
        if heads % shared or counts != [(heads,), (shared,), (shared,)]:
            return
        repeats = heads // shared
    if not all(map(_has_heads, (q, k, v))):
        return

    (q, q_scale), (k, k_scale) = _unscaled(q), _unscaled(k)
    scale = scores.scale * q_scale * k_scale * first.attributes.get_float("alpha", 1.0)
    if not math.isfinite(scale):
        return
    y_axes, after = _IN_ORDER, next_step(y)
    order = list(after.attributes.get_ints("perm") or ()) if after else []
    if after is not None and matches(after, "Transpose") and order[3:] == [3]:
        y, y_axes = after.outputs[0], np.argsort(order).tolist()
    builder = Builder(last, str(last.name or y.name))
    k_order = _IN_ORDER if first.attributes.get_int("transB") else _SWAPPED
    views = _view(builder, q, _IN_ORDER), _view(builder, k, k_order), _view(builder, v, _IN_ORDER)
    substitute(
        y,
        "Attention",
        [*(x for x, _ in views), *_masks(builder, scores.masks)],
        q_axes=views[0][1],
        k_axes=views[1][1],
        v_axes=views[2][1],
        y_axes=y_axes,
        repeats=repeats,
        scale=float(scale),
        nan_to_zero=int(p is not grouped),
    )


def _has_heads(x: ir.Value) -> bool:
    return len(sizes_of(x) or ()) == 4


def _before_regrouping(x: ir.Value) -> tuple[ir.Value, int]:
    """The input and `heads`, if `x` is a Reshape to [0, heads, -1, 0]. Otherwise `x` and 0."""
    if (node := made_by(x, "Reshape")) is not None and not node.attributes.get_int("allowzero"):
        match numbers_in(node.inputs[-1]):
            case (0, int(heads), -1, 0) if heads > 0:
                return first_input(node), heads
    return x, 0


def _unscaled(x: ir.Value) -> tuple[ir.Value, float]:
    for op_type, power in (("Mul", 1), ("Div", -1)):
        if (match := undo(x, op_type)) is not None and match[1].size == 1 and match[1].item():
            before, scale = _unscaled(match[0])
            return before, scale * match[1].item() ** power
    return x, 1.0


def _read_scores(x: ir.Value) -> _Scores | None:
    if next_step(x) is None:
        return None
    if (node := made_by(x, "Add", "Where")) is None:
        value, scale = _unscaled(x)
        source = _before_regrouping(value)[0].producer()
        return _Scores(value, scale, []) if matches(source, *_PRODUCTS) else None
    a, b = len(node.inputs) - 2, len(node.inputs) - 1
    for place, other in ((a, b), (b, a)):
        before, fill = node.inputs[place], scalar(node.inputs[other])
        if before is None or (node.op_type == "Where" and (fill is None or not fill < _HIDING)):
            continue
        if (scores := _read_scores(before)) is not None:
            scores.masks.append((node, other))
            return scores
    return None


def _masks(builder: Builder, steps: list[tuple[ir.Node, int]]) -> list[ir.Value]:
    """What the kernel adds to the scores, and where it drops them first.

    A Where replaces a score. A sum alone would let NaN and infinity through.
    """
    hiding = [step for step in steps if step[0].op_type == "Where"]
    added = _on_zeros(builder, "mask", steps)
    return added + (added if hiding == steps else _on_zeros(builder, "hidden", hiding))


def _on_zeros(builder: Builder, role: str, steps: list[tuple[ir.Node, int]]) -> list[ir.Value]:
    """The same steps on scores of 0. The list is empty if there are none."""
    masks: list[ir.Value] = []
    for index, (node, place) in enumerate(steps):
        if node.op_type == "Add" and not masks and (mask := node.inputs[place]) is not None:
            masks = [mask]
            continue
        inputs = list(node.inputs)
        scores = 2 * len(inputs) - 3 - place
        inputs[scores] = masks[0] if masks else builder.constant("scores", np.float32(0))
        masks = [builder.node(f"{role}_{index}", node.op_type, inputs)]
    return masks


def _view(builder: Builder, x: ir.Value, order: list[int]) -> tuple[ir.Value, list[int]]:
    """The kernel takes any order of axes that leaves the last one in place."""
    x, order = untransposed(x, order)
    if order[3] == 3:
        return x, order
    return builder.node(f"{x.name}.Transpose", "Transpose", [x], perm=order), _IN_ORDER
