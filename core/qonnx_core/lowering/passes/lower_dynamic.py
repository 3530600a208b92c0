"""Write each dynamic quantizer as a Q and a DQ whose scale and zero point are computed.

DynamicQuantizeLinear serves only some: PyTorch mostly fits the range to 7 bits.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, replace
from qonnx_core.lowering.integer_sums import Codes
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import DYNAMIC_CODES, Dynamic, Recurrence, placeholders
from qonnx_core.scheme.quantizers import SMALLEST_SCALE


class LowerDynamic(LoweringPass):
    """Afterwards `codes` has each quantizer's name and its tensor of codes."""

    def __init__(self) -> None:
        self.codes: list[tuple[str, ir.Value]] = []

    def requires(self, model: ir.Model) -> None:
        # Each recurrence has a dynamic quantizer inside.
        self.require_lowered(model, Recurrence)

    def apply(self, graph: ir.Graph) -> None:
        for node, placeholder in placeholders(graph, Dynamic):
            codes = _standard(node) if placeholder.is_standard else _spelled_out(node, placeholder)
            codes.codes.type = ir.TensorType(ir.DataType.UINT8)
            codes.codes.shape = first_input(node).shape
            inputs = [codes.codes, codes.scale, codes.zero_point]
            op_type = "DequantizeLinear"
            levels = Builder(node, placeholder.name).node(op_type, op_type, inputs)
            levels.meta[DYNAMIC_CODES] = codes
            replace(node.outputs[0], levels)
            self.codes += [(placeholder.name, codes.codes)] * placeholder.is_recorded

    def ensures(self, model: ir.Model) -> None:
        self.require_lowered(model, Dynamic)


def _standard(node: ir.Node) -> Codes:
    quantize = ir.node("DynamicQuantizeLinear", node.inputs[:1], num_outputs=3, name=node.name)
    node.prepend(quantize)
    codes, scale, zero_point = quantize.outputs
    codes.name, scale.name, zero_point.name = (
        f"{node.name}.{x}" for x in ("codes", "scale", "zero")
    )
    return Codes(codes, scale, zero_point, 255)


def _spelled_out(node: ir.Node, placeholder: Dynamic) -> Codes:
    op, x = Builder(node, placeholder.name).op, first_input(node)
    ranged = node.inputs[-1] or x
    low, high = (
        op(
            "Cast",
            op(end, op(f"Reduce{end}", ranged, keepdims=0), np.float32(0)),
            to=ir.DataType.DOUBLE,
        )
        for end in ("Min", "Max")
    )
    step = op("Div", op("Sub", high, low), np.float64(placeholder.max_code))
    zero = op("Div", op("Neg", low), op("Max", step, np.finfo(np.float64).tiny))
    zero_point = op("Cast", op("Round", zero), to=ir.DataType.UINT8)
    scale = op("Max", op("Cast", step, to=ir.DataType.FLOAT), np.float32(SMALLEST_SCALE))
    codes = op(
        "QuantizeLinear", op("Mul", x, op("Div", np.float32(1), scale)), np.float32(1), zero_point
    )
    # Both the zero point and the largest value may round up.
    max_code = min(placeholder.max_code + 1, 255) if ranged is x else 255
    return Codes(codes, scale, zero_point, max_code)
