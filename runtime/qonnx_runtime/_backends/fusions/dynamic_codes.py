"""Give DynamicQuantizeLinear, and a Relu or a Clip before it, to one kernel."""

import math

from qonnx_core.graph.edits import first_input, operand, scalar
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.matching.forms import made_by, next_step
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.substitute import substitute


@fusion(Op("DynamicQuantizeLinear", "x"), "DynamicCodes")
def dynamic_codes(found: Match, _: Backend) -> None:
    x, limits = found["x"], {"low": -math.inf, "high": math.inf}
    if next_step(x) and (clamp := made_by(x, "Relu", "Clip")):
        is_relu = clamp.op_type == "Relu"
        low, high = (0.0, math.inf) if is_relu else (scalar(operand(clamp, i)) for i in (1, 2))
        if low is not None and high is not None and low <= 0 <= high:
            x, limits = first_input(clamp), {"low": low, "high": high}
    substitute(found.node.outputs, "DynamicCodes", [x], limits)
