"""Give what onnxruntime leaves of a PACT body to one kernel.

    [Sub low] -> [Div step] -> [Add half] -> Floor -> [Clip] -> Q(1, 0) -> DQ -> [Add offset]

The optimizer drops the bracketed steps that do nothing. Where it fused the DQ into an integer
layer, the kernel stops at the codes.
"""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.codes import UINT8, UINT16, Codes
from qonnx_runtime._backends.matching.forms import maker, next_step
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import Declined, present, require
from qonnx_runtime._backends.matching.substitute import Input, name_of, substitute

_STEPS = Op("Div", Op("Sub", "x", Const("low"), optional=True), Const("step"), optional=True)
_FLOOR = Op("Floor", Op("Add", _STEPS, Const("half"), optional=True), name="floor")
_SHIFTED = Op("Add", "levels", Const("offset"))


@fusion(Op("QuantizeLinear", Op("Clip", _FLOOR, 0.0, Const("top"), optional=True), 1.0), "Pact")
def pact(found: Match, _: Backend) -> None:
    grid = Codes.of(found.node).grid(UINT8, UINT16)
    largest = np.iinfo(grid.dtype.numpy()).max
    top, half = found.array("top", largest).item(), found.array("half")
    require(grid.zero == 0 and 0 <= top <= largest and top % 1 == 0, "its codes are not PACT's")
    require(half.size == 1, "its rounding differs by channel")
    kernel, result = "PactCodes", found.result
    arrays, attributes = [found.array("low"), found.array("step", 1)], {"half": half.item()}
    with suppress(Declined):
        result, scale, offset, attributes["zero"] = _levels(result)
        kernel, arrays = "Pact", [*arrays, scale, offset]
    require(kernel == "Pact" or grid.dtype == UINT8, "its codes of 16 bits are read as they are")

    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    axis, *others = [axis for axis in range(-len(shape), 0) if shape[axis] != 1] or [-1]
    require(not others, "its numbers vary along several axes")
    inputs: list[Input] = [found["x"], *(np.broadcast_to(a, shape).flatten() for a in arrays)]
    name = name_of(maker(found["floor"]), maker(result))
    substitute(result, kernel, inputs, attributes | {"axis": axis, "top": float(top)}, name)


def _levels(codes: ir.Value) -> tuple[ir.Value, np.ndarray, np.ndarray, float]:
    """The float result, its scale, offset and zero point, if only a DQ reads `codes`."""
    node = present(next_step(codes, "DequantizeLinear"), "its codes are read")
    result, stored = node.outputs[0], Codes.of(node)
    channels = np.size(constant(stored.scale))  # type: ignore[arg-type]
    scale, zero = stored.scales(channels), stored.zeros(channels)
    # A negative scale gives -0, which the kernel's added offset would turn into +0.
    require((scale > 0).all() and (zero == zero[0]).all(), "its grid differs by channel")
    rank = len(present(codes.shape, "its rank is unknown")) if channels > 1 else 1
    scale = scale.reshape(-1, *[1] * (rank - 1 - (stored.axis or 0) % rank))
    if (add := next_step(result)) is not None and (found := _SHIFTED.match(add.outputs[0])):
        return found.result, scale, found.array("offset"), float(zero[0])
    return result, scale, np.zeros((), np.float32), float(zero[0])
