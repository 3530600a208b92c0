"""Give sums and products of codes to our kernels."""

import functools

import numpy as np

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import substitute_on_codes
from qonnx_runtime._backends.layers.codes import INT8, UINT8
from qonnx_runtime._backends.layers.operators import forms_of, read_operator
from qonnx_runtime._backends.library import instruction_set
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.probe import keeps_bits
from qonnx_runtime._backends.matching.reasons import present, require
from qonnx_runtime._backends.matching.substitute import IDENTITY

# Well inside what the kernels accept.
_LARGEST_RATIO = 4096
# With these, many results lie next to a tie, so that any other order of the steps moves some.
_TELLING_SCALES = {
    "Add": ((0.1, 0.3, 0.6), (0.7, 0.1, 1.4), (0.03, 0.05, 0.1)),
    "Mul": ((0.1, 0.3, 3.0), (0.7, 0.1, 4.2), (0.03, 0.05, 0.3)),
}
_PROBE = """probe (uint8[i, j] a, uint8[k, l] b) => (uint8[m, n] y0, uint8[m, n] y1, uint8[m, n] y2)
<uint8 za = {121}, uint8 zb = {7}, uint8 zy = {100}, %s> { %s }"""


@fusion(Op(forms_of("Add", "Mul")), "IntegerAdd")
def arithmetic(found: Match, backend: Backend) -> None:
    operator = read_operator(found.node, backend)
    sides = *operator.operands, present(operator.rounded, "its result is not quantized")
    # The zero point is added before the result is rounded, so 128 more could move a tie.
    types = (UINT8,) if backend.same_bits else (UINT8, INT8)
    a, b, y = grids = [side.grid(*types) for side in sides]
    largest = a.scale * b.scale if operator.kind == "Mul" else a.scale + b.scale
    require(largest <= _LARGEST_RATIO * y.scale, "its scales are far apart")
    is_right = not backend.same_bits or _rounds_as_we_do(operator.kind, instruction_set())
    require(is_right, "onnxruntime rounds it otherwise on this CPU")
    attributes: dict[str, float] = {}
    for side, grid in zip("aby", grids, strict=True):
        attributes |= grid.attributes(f"{operator.kind.lower()}_{side}_")
    kernel, operands = f"Integer{operator.kind}", [x.value for x in operator.operands]
    substitute_on_codes(found.node, operator.result, kernel, operands, [IDENTITY], attributes)


@functools.cache
def _rounds_as_we_do(kind: str, _instruction_set: str) -> bool:
    """On every pair of codes, whichever operand is broadcast."""
    scales = ", ".join(
        f"float {side}{i} = {{{scale}}}"
        for i, three in enumerate(_TELLING_SCALES[kind])
        for side, scale in zip(("sa", "sb", "sy"), three, strict=True)
    )
    node = f"y# = com.microsoft.QLinear{kind} (a, sa#, za, b, sb#, zb, sy#, zy)"
    text = _PROBE % (scales, " ".join(node.replace("#", i) for i in "012"))
    row, column = IDENTITY[None], IDENTITY[:, None]
    full = [np.ascontiguousarray(each) for each in np.broadcast_arrays(row, column)]
    calls = ({"a": a, "b": b} for a, b in (full, (row, column), (column, row)))
    return keeps_bits(arithmetic, text, calls)
