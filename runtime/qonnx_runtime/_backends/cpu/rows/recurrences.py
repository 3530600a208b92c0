"""Give an LSTM or a GRU whose recurrent weights lie on a grid to the `Recurrence` kernel.

onnxruntime turns those weights into floats as it loads them, so their codes are found again.
"""

import numpy as np

from qonnx_core.graph.edits import Builder, operand, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.matching.forms import is_used
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import fixed, present, require
from qonnx_runtime._backends.matching.substitute import add_kernel, name_of

# What the largest code of a row can be, for a symmetric grid of some bits.
_LARGEST_CODES = [code for bits in range(7, 0, -1) for code in (2**bits - 1, 2**bits)]
# Narrower weights stay in the cache as floats too.
_LEAST_WIDTH = 128
_SEQUENCE_LENGTHS, _H, _C, _PEEPHOLES = range(4, 8)


@fusion(Op("LSTM GRU", "x", Const("weights"), Const("recurrence")), "Recurrence")
def recurrences(found: Match, _: Backend) -> None:
    node, weights, recurrence = found.node, found.array("weights"), found.array("recurrence")
    directions, channels, width = recurrence.shape
    is_plain = not (operand(node, _SEQUENCE_LENGTHS) or operand(node, _PEEPHOLES))
    require(is_plain, "it has sequence lengths or peepholes")
    is_gru = node.op_type == "GRU"
    require(not is_gru or node.attributes.get_int("linear_before_reset"), "it resets first")
    require(width >= _LEAST_WIDTH, "it is narrow")
    codes, scale = present(_on_a_grid(recurrence), "its weights are not quantized")
    biases = np.zeros((directions, 2, channels), np.float32)
    if operand(node, 3):
        biases = fixed(node.inputs[3], "bias").reshape(biases.shape)

    matrix = weights.reshape(directions * channels, -1).T
    from_x = Builder(node, name_of(node)).op("MatMul", found["x"], matrix)
    states = operand(node, _H), operand(node, _C)
    inputs = from_x, codes.swapaxes(1, 2), scale, biases[:, 0], biases[:, 1], *states
    is_reversed = node.attributes.get_string("direction") == "reverse"
    attributes = {"gates": channels // width, "reverse": int(is_reversed)}
    results = add_kernel(node, "Recurrence", inputs, attributes, results=len(node.outputs))
    for old, new in [pair for pair in zip(node.outputs, results, strict=True) if is_used(pair[0])]:
        replace(old, new)


def _on_a_grid(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """int8 codes, and a scale for each row of the last axis."""
    rows = weights.reshape(-1, weights.shape[-1])
    codes, scale = np.zeros(rows.shape, np.int8), np.ones(len(rows), np.float32)
    largest = abs(rows).max(1)
    pending = np.flatnonzero(largest)
    if not np.isfinite(largest).all():
        return None
    for code in _LARGEST_CODES:
        own = largest[pending] / np.float32(code)
        steps = rows[pending] / own[:, None]
        whole = np.rint(steps)
        # As far as the roundings of a product and a quotient in float32 can move it.
        fits = (abs(steps - whole) <= 2.0**-21 * abs(whole)).all(1) & (whole.max(1) < 128)
        codes[pending[fits]], scale[pending[fits]], pending = whole[fits], own[fits], pending[~fits]
    return None if pending.size else (codes.reshape(weights.shape), scale)
