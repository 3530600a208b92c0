"""What the nodes of the QONNX dialect mean."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from qonnx_core.scheme.grid import Rounding

NAME = "qonnx"
# Older files use the later ones.
DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
# HALF_UP sends a negative tie away from zero, so it is ours only on unsigned integers.
MODES = {
    "ROUND": Rounding.HALF_EVEN,
    "HALF_EVEN": Rounding.HALF_EVEN,
    "FLOOR": Rounding.FLOOR,
    "HALF_UP": Rounding.HALF_UP,
}


@dataclass(frozen=True)
class Range:
    """The integers that a Quant node gives."""

    bits: int
    is_signed: bool
    is_narrow: bool

    @classmethod
    def holding(cls, max_code: int, zero: int | np.ndarray, rounding: Rounding) -> "Range":
        """A signed one if that needs no zero point. One signed bit would mean -1 and 1."""
        bits = max_code.bit_length()
        is_narrow = max_code == 2**bits - 2
        signed = cls(bits, True, is_narrow)
        fits = bits > 1 and rounding is not Rounding.HALF_UP and np.all(zero == -signed.least)
        return signed if fits else cls(bits, False, is_narrow)

    @property
    def least(self) -> int:
        return -(2 ** (self.bits - 1)) + self.is_narrow if self.is_signed else 0

    @property
    def most(self) -> int:
        return 2 ** (self.bits - 1) - 1 if self.is_signed else 2**self.bits - 1 - self.is_narrow


def infer_shapes(model: ir.Model) -> None:
    """ONNX knows none of these nodes. Each gives the shape of its first input."""
    copy = model.clone()
    for node in copy.graph:
        if node.domain in DOMAINS:
            node.domain, node.op_type = "", "Identity"
            node.resize_inputs(1)
            node.attributes.clear()
    common.NameFixPass()(copy)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(copy)
    for node, twin in zip(model.graph, copy.graph, strict=True):
        for value, inferred in zip(node.outputs, twin.outputs, strict=True):
            value.type, value.shape = inferred.type, inferred.shape
