"""Write a piece of the user's arithmetic as ONNX nodes."""

from collections.abc import Mapping

import onnx_ir as ir

from qonnx_core.graph.edits import Builder
from qonnx_core.scheme.term import Term


def write_term(
    builder: Builder, term: Term, given: Mapping[Term, ir.Value], inner_axes: int
) -> ir.Value:
    """`inner_axes` come after the one along which the constants vary."""
    values = dict(given)
    for part in term.parts:
        if part in values:
            continue
        if (array := part.value) is not None:
            shaped = array.reshape(-1, *[1] * inner_axes) if array.ndim else array
            values[part] = builder.constant("constant", shaped)
            continue
        op_type, inputs = part.op, [values[arg] for arg in part.args]
        if op_type in ("Min", "Max") and getattr(part.args[1].value, "ndim", None) == 0:
            # Clip is the faster kernel.
            bounds = [inputs[1]] if op_type == "Max" else [None, inputs[1]]
            values[part] = builder.node("Clip", "Clip", [inputs[0], *bounds])
        else:
            to = ir.DataType.from_numpy(part.dtype) if op_type == "Cast" else None
            values[part] = builder.node(op_type, op_type, inputs, to=to)
    return values[term]
