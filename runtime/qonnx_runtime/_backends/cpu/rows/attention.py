"""Give softmax(scale * q k' + mask) v to the `Attention` kernel, in the layouts that it finds."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, replace, scalar
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.rows.layouts import untransposed
from qonnx_runtime._backends.inference.contents import numbers_in
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.layers.codes import grid_of
from qonnx_runtime._backends.layers.operators import read_operator
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.forms import made_by, maker, matches, next_step
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import IN_FLOAT, present, require
from qonnx_runtime._backends.matching.substitute import substitute

_IN_ORDER, _SWAPPED = [0, 1, 2, 3], [0, 1, 3, 2]
_PRODUCTS = ("MatMul", "FusedMatMul")
# A Where is taken for a mask if its fill is this low.
_HIDING = -1e30
_SCALED = Op("Mul Div", "x", Const("factor"))
# As PyTorch's exporter writes it.
_GUARDED = Op("Where", Op("IsNaN", "p"), Const("fill"), Op("Softmax", name="p"))


@dataclass
class _Scores:
    """scale * `value`, then each step of `masks`, an Add or a Where with the place of its mask."""

    value: ir.Value
    scale: float
    masks: list[tuple[ir.Node, int]]


@fusion(_GUARDED, "NanToZero")
def nan_to_zero(found: Match, _: Backend) -> None:
    if (p := _unguarded(found.result)) is not None:
        substitute(found.result, "NanToZero", [p])


def _unguarded(p: ir.Value) -> ir.Value | None:
    if (found := _GUARDED.match(p)) is None:
        return None
    # onnxruntime's Where need not keep the sign of -0, which a Softmax never gives.
    fill = found.array("fill")
    is_zero = fill.dtype == np.float32 and fill.ndim <= 1 and fill.tobytes() == bytes(4)
    return found["p"] if is_zero else None


@fusion(Op("MatMulIntegerToFloat", "q", "k"), "IntegerAttention")
def split_scores(found: Match, backend: Backend) -> None:
    """Undo onnxruntime's fusion of two DQs with the product before a Softmax."""
    node, last = found.node, next_step(found.result)
    while matches(last, "Mul", "Div", "Add", "Where"):
        last = next_step(last.outputs[0])
    require(matches(last, "Softmax") and _has_heads(found.result), "it is no attention")
    require(not backend.same_bits, "onnxruntime sums it in another order")
    operator = read_operator(node, backend)
    require(operator.bias is None and all(x.grid() for x in operator.operands), "it has a bias")
    builder, levels = Builder(node, str(node.name)), []
    for codes in operator.operands:
        levels.append(
            builder.node("levels", "DequantizeLinear", [codes.value, codes.scale, codes.zero])
        )
        levels[-1].type, levels[-1].shape = found.result.type, codes.value.shape
    replace(found.result, builder.node("MatMul", "MatMul", levels))


@fusion(Op("MatMul", "weights", "v"), "Attention")
def attention(found: Match, backend: Backend) -> None:
    last, weights, v, y = found.node, found["weights"], found["v"], found.result
    require(not backend.same_bits and weights.dtype == ir.DataType.FLOAT, IN_FLOAT)
    grouped, shared = _before_regrouping(weights)
    p = _unguarded(grouped) or grouped
    softmax = present(made_by(p, "Softmax"), "it is no attention")
    require(softmax.attributes.get_int("axis") in (-1, 3) and _has_heads(p), "it has no heads")
    # Where something else reads the weights, they have to be computed anyway.
    is_private = not p.is_graph_output() and len(p.consumers()) == 1 + (p is not grouped)
    require(is_private and next_step(weights), "its attention weights are read elsewhere")
    scores = present(_read_scores(first_input(softmax)), "its scores have other steps")
    products, heads = _before_regrouping(scores.value)
    first = present(made_by(products, *_PRODUCTS), "its scores are no product")
    q, k, repeats = first_input(first), present(first.inputs[1], "it has no keys"), 1
    if shared or heads:
        # Queries that share their keys are rows of one product.
        (q, count), after = _before_regrouping(q), next_step(y)
        y = y if after is None else after.outputs[0]
        counts = [(sizes_of(x) or (0, 0))[1:2] for x in (q, k, v)]
        fits = shared and count == shared and _before_regrouping(y)[1] == heads
        # The kernel checks a count of queries' heads that is not known before.
        is_open = heads != shared and isinstance(counts[0][0], str)
        fits = fits and heads % shared == 0 and counts[1:] == [(shared,), (shared,)]
        fits = fits and (is_open or counts[0] == (heads,))
        require(fits, "its heads are grouped in another way")
        repeats = heads // shared
    require(all(map(_has_heads, (q, k, v))), "it has no heads")

    (q, q_scale), (k, k_scale) = _unscaled(q), _unscaled(k)
    scale = scores.scale * q_scale * k_scale * first.attributes.get_float("alpha", 1.0)
    require(math.isfinite(scale), "its scale is not finite")
    y, gain = _with_gain(y)
    y_axes, after = _IN_ORDER, next_step(y)
    order = list(after.attributes.get_ints("perm") or ()) if after else []
    if after is not None and matches(after, "Transpose") and order[3:] == [3]:
        y, y_axes = after.outputs[0], np.argsort(order).tolist()
    builder = Builder(maker(y), str(last.name or y.name))
    k_order = _IN_ORDER if first.attributes.get_int("transB") else _SWAPPED
    sources = [untransposed(q, _IN_ORDER), untransposed(k, k_order), untransposed(v, _IN_ORDER)]
    kernel = "Attention"
    others = {"repeats": repeats, "scale": float(scale), "nan_to_zero": int(p is not grouped)}
    grids = [grid for x, _ in sources if (grid := grid_of(made_by(x, "DequantizeLinear")))]
    if len(grids) == len(sources):
        kernel = "IntegerAttention"
        sources = [(first_input(maker(x)), order) for x, order in sources]
        for role, grid in zip("qkv", grids, strict=True):
            others |= grid.attributes(f"{role}_")
    views = [_view(builder, x, order) for x, order in sources]
    attributes = {f"{role}_axes": axes for role, (_, axes) in zip("qkv", views, strict=True)}
    masks = [*_masks(builder, scores.masks), None, None][:2]
    inputs = [*(x for x, _ in views), *masks, gain]
    substitute(y, kernel, inputs, attributes | {"y_axes": y_axes} | others)


def _with_gain(y: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """After a factor for each query, such as the 0 of one that sees no key, and that factor."""
    chain = Chain(y)
    if not chain.is_at("Mul") or (sizes_of(gain := chain.other_operand()) or ())[3:] != (1,):
        return y, None
    chain.advance()
    return chain.value, gain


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
    if (found := _SCALED.match(x)) is None or not (factor := scalar(found["factor"])):
        return x, 1.0
    before, scale = _unscaled(found["x"])
    return before, scale * factor ** (1 if found.node.op_type == "Mul" else -1)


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
