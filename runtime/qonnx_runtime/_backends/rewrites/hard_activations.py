"""Give `clip(x + 3, 0, 6) / 6` and `x * clip(x + 3, 0, 6) / 6` on floats to one kernel each."""

import onnx_ir as ir

from qonnx_core.graph.edits import first_input, operand, scalar
from qonnx_runtime._backends.rewrites.matching import made_by, matches
from qonnx_runtime._backends.rewrites.substitute import substitute, undo


def substitute_hard_activations(graph: ir.Graph) -> None:
    for node in graph:
        if not matches(node, "Div") or (sixfold := _without(node.outputs[0], "Div", 6)) is None:
            continue
        if (x := _without_shifted_relu6(sixfold)) is not None:
            substitute(node.outputs[0], "HardSigmoid", [x])
        elif (product := made_by(sixfold, "Mul")) is not None:
            for x, gate in (product.inputs, product.inputs[::-1]):
                if x is not None and _is_same(_without_shifted_relu6(gate), x):
                    substitute(node.outputs[0], "HardSwish", [x])
                    break


def _is_same(a: ir.Value | None, b: ir.Value) -> bool:
    """onnxruntime gives each reader of a DQ a copy of its own."""
    first, second = (made_by(value, "DequantizeLinear") for value in (a, b))
    if first is None or second is None:
        return a is b
    return first.inputs == second.inputs and dict(first.attributes) == dict(second.attributes)


def _without(value: ir.Value, op_type: str, number: float) -> ir.Value | None:
    match = undo(value, op_type)
    return match[0] if match is not None and (match[1] == number).all() else None


def _without_shifted_relu6(value: ir.Value | None) -> ir.Value | None:
    clip = made_by(value, "Clip")
    if clip is None or (scalar(operand(clip, 1)), scalar(operand(clip, 2))) != (0, 6):
        return None
    return _without(first_input(clip), "Add", 3)
