"""Shorten the Reshapes and Transposes that PyTorch's exporter writes around attention."""

import onnx_ir as ir

from qonnx_core.graph.edits import first_input, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import transposed
from qonnx_runtime._backends.inference.sizes import have_one_shape, sizes_of
from qonnx_runtime._backends.matching.forms import made_by
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion, in_order
from qonnx_runtime._backends.matching.reasons import require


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


def untransposed(x: ir.Value, order: list[int]) -> tuple[ir.Value, list[int]]:
    """The tensor before any Transposes, and the order of its axes that gives `x` in `order`."""
    while (node := made_by(x, "Transpose")) is not None:
        if len(before := node.attributes.get_ints("perm") or ()) != len(order):
            break
        x, order = first_input(node), [before[axis] for axis in order]
    return x, order


shorten_layouts = in_order(_idle_reshapes, _transposed_keys)
