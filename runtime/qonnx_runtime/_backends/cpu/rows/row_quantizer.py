"""A quantizer on rows of floats, which a kernel can take as its last step."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.quantizers import can_quantize
from qonnx_runtime._backends.layers.codes import Codes, grid_of
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import IDENTITY, substitute

# ScaledCodes takes one row at a time.
_LEAST_WIDTH = 16


@dataclass(frozen=True)
class RowQuantizer:
    """clip(round(x * factors / step) + zero, low, high)"""

    factors: np.ndarray
    step: float = 1.0
    zero: int = 0
    low: int = 0
    high: int = 255

    @property
    def attributes(self) -> dict[str, float]:
        return {"step": self.step, "zero": self.zero, "low": self.low, "high": self.high}


def no_quantizer(width: int) -> RowQuantizer:
    """For a kernel that gives floats."""
    return RowQuantizer(np.ones(width, np.float32))


def read_quantizer(start: Chain, backend: Backend) -> tuple[RowQuantizer, ir.Value] | None:
    """[Mul] -> [Div] -> Q -> [Clip], and its codes."""
    chain = dataclasses.replace(start)
    factors, divisors = chain.take_numbers("Mul"), chain.take_numbers("Div")
    if (grid := grid_of(chain.take("QuantizeLinear"))) is None or not can_quantize(backend):
        return None
    if divisors is not None and (grid.scale != 1 or (divisors != divisors[0]).any()):
        return None
    table, limits = chain.table(), (0, 255)
    if table is not None and np.array_equal(table, IDENTITY.clip(table[0], table[-1])):
        limits = int(chain.take_table().min()), int(table.max())
    factors = np.ones(chain.channels, np.float32) if factors is None else factors
    step = grid.scale if divisors is None else divisors[0]
    return RowQuantizer(factors, float(step), grid.zero, *limits), chain.value


@fusion(Op("QuantizeLinear", Op("Mul", "x", Const("factors"), once=True)), "ScaledCodes")
def scaled_codes(found: Match, backend: Backend) -> None:
    factors, grid = found.array("factors"), Codes.of(found.node).grid()
    require(_LEAST_WIDTH <= factors.size == factors.shape[-1], "its factors are no row")
    require(can_quantize(backend), "onnxruntime rounds it otherwise on this CPU")
    attributes = {"step": float(grid.scale), "zero": grid.zero}
    substitute(found.result, "ScaledCodes", [found["x"], factors.ravel(), IDENTITY], attributes)
