"""Shorten the Reshapes and Transposes that PyTorch's exporter writes around attention."""

import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, replace
from qonnx_runtime._backends.inference.sizes import have_one_shape, sizes_of
from qonnx_runtime._backends.rewrites.matching import made_by, matches


def shorten_layouts(graph: ir.Graph) -> None:
    for node in graph:
        if not matches(node, "Reshape") or node.outputs[0].is_graph_output():
            continue
        x, result = first_input(node), node.outputs[0]
        if have_one_shape(x, result):
            result.replace_all_uses_with(x)
            graph.remove(node, safe=True)
        elif (keys := _transposed_keys(node)) is not None:
            x, order = untransposed(keys, [0, 1, 3, 2])
            builder = Builder(node, str(node.name or result.name))
            replace(result, builder.node("Transpose", "Transpose", [x], perm=order))


def untransposed(x: ir.Value, order: list[int]) -> tuple[ir.Value, list[int]]:
    """The tensor before any Transposes, and the order of its axes that gives `x` in `order`."""
    while (node := made_by(x, "Transpose")) is not None:
        if len(before := node.attributes.get_ints("perm") or ()) != len(order):
            break
        x, order = first_input(node), [before[axis] for axis in order]
    return x, order


def _transposed_keys(last: ir.Node) -> ir.Value | None:
    """[b, h, n, d], if this is the end of -> [b * h, n, d] -> [b * h, d, n] -> [b, h, d, n]."""
    swap = made_by(last.inputs[0], "Transpose")
    if swap is None or list(swap.attributes.get_ints("perm") or ()) != [0, 2, 1]:
        return None
    if (merge := made_by(swap.inputs[0], "Reshape")) is None:
        return None
    sizes, merged = sizes_of(keys := first_input(merge)), sizes_of(merge.outputs[0])
    if sizes is None or merged is None or len(sizes) != 4 or merged[1:] != sizes[2:]:
        return None
    return keys if sizes_of(last.outputs[0]) == (*sizes[:2], sizes[3], sizes[2]) else None
