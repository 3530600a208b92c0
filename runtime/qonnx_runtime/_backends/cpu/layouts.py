"""Shorten the Reshapes and Transposes that PyTorch's exporter writes around attention."""

import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, is_op, producer, replace
from qonnx_runtime._backends.cpu.sizes import gives_sizes, reshaped_sizes, sizes_of


def shorten_layouts(graph: ir.Graph) -> None:
    for node in graph:
        if not is_op(node, "Reshape") or node.outputs[0].is_graph_output():
            continue
        x, result = first_input(node), node.outputs[0]
        if gives_sizes(node, sizes_of(x)):
            result.replace_all_uses_with(x)
            graph.remove(node, safe=True)
        elif (keys := _transposed_keys(node)) is not None:
            x, order = untransposed(keys, [0, 1, 3, 2])
            builder = Builder(node, str(node.name or result.name))
            replace(result, builder.node("Transpose", "Transpose", [x], perm=order))


def untransposed(x: ir.Value, order: list[int]) -> tuple[ir.Value, list[int]]:
    """The tensor before any Transposes, and the order of its axes that gives `x` in `order`."""
    while (node := producer(x, "Transpose")) is not None:
        if len(before := node.attributes.get_ints("perm") or ()) != len(order):
            break
        x, order = first_input(node), [before[axis] for axis in order]
    return x, order


def _transposed_keys(last: ir.Node) -> ir.Value | None:
    """[b, h, n, d], if this is the end of -> [b * h, n, d] -> [b * h, d, n] -> [b, h, d, n]."""
    swap = producer(last.inputs[0], "Transpose")
    if swap is None or list(swap.attributes.get_ints("perm") or ()) != [0, 2, 1]:
        return None
    if (merge := producer(swap.inputs[0], "Reshape")) is None:
        return None
    sizes, merged = sizes_of(keys := first_input(merge)), reshaped_sizes(merge)
    if sizes is None or merged is None or len(sizes) != 4 or merged[1:] != sizes[2:]:
        return None
    return keys if gives_sizes(last, (*sizes[:2], sizes[3], sizes[2])) else None
