"""Give the six nodes of rotary positions to one kernel. In a decoding step, each node counts."""

import onnx_ir as ir

from qonnx_core.graph.edits import first_input
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.rewrites.matching import made_by, matches
from qonnx_runtime._backends.rewrites.substitute import substitute


def substitute_rotary(graph: ir.Graph) -> None:
    """x * cos + concat(-second half of x, first half of x) * sin"""
    for node in graph:
        if not matches(node, "Add"):
            continue
        straight, turned = (made_by(value, "Mul") for value in node.inputs)
        if straight is None or turned is None:
            continue
        x = first_input(straight)
        if x.dtype == ir.DataType.FLOAT and _turns(first_input(turned), x):
            substitute(node.outputs[0], "Rotary", [x, straight.inputs[1], turned.inputs[1]])


def _turns(value: ir.Value, x: ir.Value) -> bool:
    if (concat := made_by(value, "Concat")) is None or len(concat.inputs) != 2:
        return False
    negation, split = made_by(concat.inputs[0], "Neg"), made_by(concat.inputs[1], "Split")
    if negation is None or split is None or not (sizes := sizes_of(x)):
        return False
    if split.inputs[0] is not x or list(split.outputs) != [concat.inputs[1], negation.inputs[0]]:
        return False
    if any(n.attributes.get_int("axis", 0) not in (-1, len(sizes) - 1) for n in (split, concat)):
        return False
    first, second = (sizes_of(half) for half in split.outputs)
    return first is not None and first == second and isinstance(first[-1], int) and first[-1] > 0
