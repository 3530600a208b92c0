"""Shorten the Reshapes and Transposes that PyTorch's exporter writes around attention."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import reordered, transposed
from qonnx_runtime._backends.inference.sizes import have_one_shape, sizes_of
from qonnx_runtime._backends.matching.forms import made_by, maker, next_step
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion, in_order
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import name_of


@fusion(Op("Pad", "x", Const("widths")))
def _idle_pads(found: Match, _: Backend) -> None:
    if not found.array("widths").any() and not found.result.is_graph_output():
        replace(found.result, found["x"])


_SCORES = Op("Add", Op("MatMul FusedMatMul", "queries"), "bias", name="scores")


@fusion(Op("Reshape", Op("Add", Op("Reshape", _SCORES, name="split", once=True), Const("mask"))))
def _window_masks(found: Match, _: Backend) -> None:
    """[images * windows, heads, n, n] get an axis of windows, for their masks. Repeat those."""
    scores, mask, split = found["scores"], found.array("mask"), sizes_of(found["split"]) or ()
    sizes = sizes_of(scores) or ()
    require(len(sizes) == 4 and split[2:] == sizes[1:], "it splits other axes")
    require(have_one_shape(scores, found.result), "it merges other axes")
    require((sizes_of(found["queries"]) or ())[:3] == sizes[:3], "its queries are broadcast")
    require(mask.shape == (1, split[1], 1, *sizes[2:]), "it has no mask for each window")
    builder = Builder(found.node, name_of(found.node))
    if isinstance(images := split[0], int):
        masks = builder.constant("masks", np.tile(mask[0], (images, 1, 1, 1)))
    else:
        # Asking the scores for their size would keep them from joining the attention.
        count = builder.op("Gather", builder.op("Shape", found["queries"]), [0])
        repeats = builder.op("Concat", builder.op("Div", count, [mask.shape[1]]), [1, 1, 1], axis=0)
        masks = builder.op("Tile", mask[0], repeats)
    replace(found.result, builder.op("Add", scores, masks))


@fusion(Op("Reshape", "x"))
def _idle_reshapes(found: Match, _: Backend) -> None:
    if have_one_shape(found["x"], found.result) and not found.result.is_graph_output():
        replace(found.result, found["x"])


@fusion(Op("Reshape", Op("Transpose", Op("Reshape", "keys", name="merged"), perm=[0, 2, 1])))
def _transposed_keys(found: Match, _: Backend) -> None:
    """[b, h, n, d] -> [b * h, n, d] -> [b * h, d, n] -> [b, h, d, n]"""
    sizes, merged = sizes_of(found["keys"]) or (), sizes_of(found["merged"]) or ()
    require(len(sizes) == 4 and merged[1:] == sizes[2:], "it merges other axes")
    require(sizes_of(found.result) == (*sizes[:2], sizes[3], sizes[2]), "it splits other axes")
    replace(found.result, transposed(found.node, *untransposed(found["keys"], [0, 1, 3, 2])))


@fusion(Op("Squeeze", Op("Transpose", "x", name="moved", once=True), Const("axes")))
def _squeezed_heads(found: Match, _: Backend) -> None:
    """One of q, k and v, cut from their common projection. Attention reads any order of axes."""
    first, *rest = maker(found["moved"]).attributes.get_ints("perm") or (0,)
    require(found.array("axes").tolist() == [0] and len(rest) == 4, "it drops other axes")
    squeezed = Builder(found.node, name_of(found.node)).op("Squeeze", found["x"], [first])
    order = [axis - (axis > first) for axis in rest]
    squeezed.type = found.result.type
    squeezed.shape = reordered(found.result.shape, np.argsort(order).tolist())
    replace(found.result, transposed(found.node, squeezed, order))


def between_reshapes(x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The tensors before and after them, if `x` comes from a Reshape and `y` goes to one alone."""
    before, after = made_by(x, "Reshape", "Flatten"), next_step(y, "Reshape")
    return (first_input(before), after.outputs[0]) if before and after else (x, y)


def around_rows(x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The same, if they only merge all axes but the last, and split them again."""
    outer = between_reshapes(x, y)
    a, b, inner_a, inner_b = (sizes_of(each) or () for each in (*outer, x, y))
    is_by_row = a[1:] and a[:-1] == b[:-1] and (a[-1:], b[-1:]) == (inner_a[-1:], inner_b[-1:])
    return outer if is_by_row else (x, y)


def untransposed(x: ir.Value, order: list[int]) -> tuple[ir.Value, list[int]]:
    """The tensor before any Transposes, and the order of its axes that gives `x` in `order`."""
    while (node := made_by(x, "Transpose")) is not None:
        if len(before := node.attributes.get_ints("perm") or ()) != len(order):
            break
        x, order = first_input(node), [before[axis] for axis in order]
    return x, order


shorten_layouts = in_order(
    _idle_pads, _window_masks, _idle_reshapes, _squeezed_heads, _transposed_keys
)
