"""Give `clip(x + 3, 0, 6) / 6` and `x * clip(x + 3, 0, 6) / 6` on floats to one kernel each."""

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.substitute import substitute

_SIXFOLD_GATE = Op("Clip", Op("Add", "x", 3.0), 0.0, 6.0)


@fusion(Op("Div", _SIXFOLD_GATE, 6.0), "HardSigmoid")
def hard_sigmoid(found: Match, _: Backend) -> None:
    substitute(found.result, "HardSigmoid", [found["x"]])


@fusion(Op("Div", Op("Mul", "x", _SIXFOLD_GATE), 6.0), "HardSwish")
def hard_swish(found: Match, _: Backend) -> None:
    substitute(found.result, "HardSwish", [found["x"]])
