"""Give the six nodes of rotary positions to one kernel. In a decoding step, each node counts."""

import onnx_ir as ir

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.inference.sizes import have_one_shape, sizes_of
from qonnx_runtime._backends.matching.forms import maker
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import substitute

_FIRST, _SECOND = (Op("Split", "x", name=name) for name in ("first", "second"))
_TURNED = Op("Concat", Op("Neg", _SECOND), _FIRST, name="turned")


@fusion(Op("Add", Op("Mul", "x", "cos"), Op("Mul", _TURNED, "sin")), "Rotary")
def rotary(found: Match, _: Backend) -> None:
    x, halves = found["x"], [found["first"], found["second"]]
    split, concat = maker(halves[0]), maker(found["turned"])
    require(x.dtype == ir.DataType.FLOAT, "it is not float32")
    require(list(split.outputs) == halves and len(concat.inputs) == 2, "it has other parts")
    sizes = sizes_of(halves[0]) or (None,)
    require(have_one_shape(*halves) and isinstance(sizes[-1], int) and sizes[-1], "they differ")
    axes = {node.attributes.get_int("axis", 0) % len(sizes) for node in (split, concat)}
    require(axes == {len(sizes) - 1}, "it turns another axis")
    substitute(found.result, "Rotary", [x, found["cos"], found["sin"]])
