"""An operator on codes, whether it stands between DQ and Q nodes or onnxruntime has fused them."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from qonnx_core.graph.edits import first_input, operand
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.codes import INT8, UINT8, Codes
from qonnx_runtime._backends.matching.forms import made_by, next_step
from qonnx_runtime._backends.matching.reasons import IN_FLOAT, present, require


class _Places(NamedTuple):
    """Among a node's inputs. Those that it does not have are past the last one."""

    kind: str
    # For each operand: its codes, their scale and their zero point.
    operands: tuple[tuple[int, int, int], ...]
    result: tuple[int, int] = (9, 9)
    bias: int = 9


_ONE, _TWO, _UNSCALED = ((0, 1, 2),), ((0, 1, 2), (3, 4, 5)), ((0, 9, 2), (1, 9, 3))
_FUSED = {
    "QLinearConv": _Places("Conv", _TWO, (6, 7), 8),
    "ConvInteger": _Places("Conv", _UNSCALED),
    "QLinearMatMul": _Places("MatMul", _TWO, (6, 7)),
    "QGemm": _Places("MatMul", _TWO, (7, 8), 6),
    "MatMulInteger": _Places("MatMul", _UNSCALED),
    "MatMulIntegerToFloat": _Places("MatMul", ((0, 2, 4), (1, 3, 5)), bias=6),
    "QLinearAdd": _Places("Add", _TWO, (6, 7)),
    "QLinearMul": _Places("Mul", _TWO, (6, 7)),
    "QLinearAveragePool": _Places("AveragePool", _ONE, (3, 4)),
    "QLinearGlobalAveragePool": _Places("GlobalAveragePool", _ONE, (3, 4)),
    "NhwcMaxPool": _Places("MaxPool", ((0, 9, 9),)),
}


def forms_of(*kinds: str) -> str:
    """The operators that `read_operator` reads as one of these, for a pattern."""
    fused = [name for name, places in _FUSED.items() if places.kind in kinds]
    return " ".join([*kinds, *fused, *["Gemm"] * ("MatMul" in kinds)])


@dataclass(frozen=True)
class Operator:
    node: ir.Node
    # The standard operator, with MatMul for Gemm too.
    kind: str
    operands: tuple[Codes, ...]
    # None if its result is not rounded.
    rounded: Codes | None
    bias: ir.Value | None
    is_fused: bool

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0] if self.rounded is None else self.rounded.value

    @property
    def channels_last(self) -> bool:
        return self.node.op_type == "NhwcMaxPool" or bool(
            self.node.attributes.get_int("channels_last")
        )


def read_operator(node: ir.Node, backend: Backend) -> Operator:
    y, is_on_codes = node.outputs[0], first_input(node).dtype in (UINT8, INT8)
    require(len(node.outputs) == 1, "it has a second result")
    places = _FUSED.get(
        "NhwcMaxPool" if node.op_type == "MaxPool" and is_on_codes else node.op_type
    )
    if places is None:
        require(not backend.same_bits, IN_FLOAT)
        return _between_quantizers(node)
    operands = tuple(
        Codes(present(node.inputs[x], "it lacks an input"), operand(node, s), operand(node, z))
        for x, s, z in places.operands
    )
    scale, zero = (operand(node, place) for place in places.result)
    rounded = Codes(y, scale, zero) if scale or zero or places.kind == "MaxPool" else None
    return Operator(node, places.kind, operands, rounded, operand(node, places.bias), True)


def _between_quantizers(node: ir.Node) -> Operator:
    kind = "MatMul" if node.op_type == "Gemm" else node.op_type
    operands = tuple(
        Codes.of(present(made_by(x, "DequantizeLinear"), "one of its inputs is not quantized"))
        for x in node.inputs[:2]
    )
    target = next_step(node.outputs[0], "QuantizeLinear")
    return Operator(
        node, kind, operands, Codes.of(target) if target else None, operand(node, 2), False
    )
