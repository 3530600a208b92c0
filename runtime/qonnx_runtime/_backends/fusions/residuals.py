"""Let a convolution add a residual to its result."""

from typing import Any, NamedTuple

import onnx_ir as ir

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.inference.sizes import have_one_shape
from qonnx_runtime._backends.matching.forms import next_step
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import present, require
from qonnx_runtime._backends.matching.substitute import attributes_of, name_of, substitute

_SUM = Op("IntegerAdd", Op("IntegerConv", name="layer", once=True), "residual", "table")


class Residual(NamedTuple):
    result: ir.Value
    # The other term, and the sum's table.
    inputs: list[ir.Value]
    attributes: dict[str, Any]


def residual_after(codes: ir.Value) -> Residual | None:
    """The sum that alone reads a convolution's `codes`."""
    add = next_step(codes)
    for found in _SUM.matches(add.outputs[0] if add else None):
        if found["layer"] is codes:
            order = {"residual_first": found.node.inputs.index(codes)}
            inputs = [found["residual"], found["table"]]
            return Residual(found.result, inputs, attributes_of(found.node) | order)
    return None


@fusion(Op("IntegerConv"), "IntegerConvAdd")
def residuals(found: Match, _: Backend) -> None:
    result, inputs, attributes = present(residual_after(found.result), "no sum follows")
    require(have_one_shape(found.result, inputs[0]), "a term may be broadcast")
    attributes |= attributes_of(layer := found.node)
    substitute(result, "IntegerConvAdd", [*layer.inputs, *inputs], attributes, name_of(layer))
