"""Give the six nodes of rotary positions to one kernel. In a decoding step, each node counts."""

import onnx_ir as ir

from qonnx_core.graph.edits import first_input, is_op, producer
from qonnx_runtime._backends.cpu.sizes import listed_sizes, sizes_of
from qonnx_runtime._backends.rewrites.substitute import substitute


def substitute_rotary(graph: ir.Graph) -> None:
    """x * cos + concat(-second half of x, first half of x) * sin"""
    for node in graph:
        if not is_op(node, "Add"):
            continue
        straight, turned = (producer(value, "Mul") for value in node.inputs)
        if straight is None or turned is None:
            continue
        x = first_input(straight)
        if x.dtype == ir.DataType.FLOAT and _turns(first_input(turned), x):
            substitute(node.outputs[0], "Rotary", [x, straight.inputs[1], turned.inputs[1]])


def _turns(value: ir.Value, x: ir.Value) -> bool:
    if (concat := producer(value, "Concat")) is None or len(concat.inputs) != 2:
        return False
    negation, split = producer(concat.inputs[0], "Neg"), producer(concat.inputs[1], "Split")
    if negation is None or split is None or not (sizes := sizes_of(x)):
        return False
    if split.inputs[0] is not x or list(split.outputs) != [concat.inputs[1], negation.inputs[0]]:
        return False
    if any(n.attributes.get_int("axis", 0) not in (-1, len(sizes) - 1) for n in (split, concat)):
        return False
    match listed_sizes(split.inputs[-1]):
        case (int(first), int(second)):
            return first == second > 0
    return False
