"""Read a quantizer on rows of floats, which a kernel can take as its last step."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx.parser
import onnx_ir as ir

from qonnx_core.graph.edits import constant, operand, scalar
from qonnx_runtime._backends.rewrites.matching import matches, next_step
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, is_kernel, undo
from qonnx_runtime._stock import run_once

_PROBE = """<ir_version: 10, opset_import: ["" : 21]>
probe (float[n] x) => (uint8[n] y) <float step = {0.3}, uint8 zero = {101}>
{ y = QuantizeLinear (x, step, zero) }"""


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


def step_on_rows(x: ir.Value, node: ir.Node | None, op_type: str, width: int) -> np.ndarray | None:
    """The constant for each place of a row, if `node` is `op_type(x, constant)`."""
    if node is None or (match := undo(node.outputs[0], op_type)) is None or match[0] is not x:
        return None
    array = match[1]
    is_row = array.size == 1 or array.size == array.shape[-1] == width
    return np.broadcast_to(array.ravel(), width) if is_row else None


def read_quantizer(
    x: ir.Value, node: ir.Node | None, width: int
) -> tuple[RowQuantizer, ir.Value] | None:
    """[Mul] -> [Div] -> Q -> [Clip], and its codes, if `node` starts that on `x`."""
    factors, divisor = np.ones(width, np.float32), None
    if node is not None and (found := step_on_rows(x, node, "Mul", width)) is not None:
        factors, node = found, next_step(x := node.outputs[0])
    if node is not None and step_on_rows(x, node, "Div", 1) is not None:
        divisor, node = scalar(node.inputs[1]), next_step(x := node.outputs[0])
    if node is None or (grid := read_grid(node)) is None or node.inputs[0] is not x:
        return None
    (step, zero), codes = grid, node.outputs[0]
    if divisor is not None and step != 1:
        return None
    low, high = 0, 255
    if is_kernel(after := next_step(codes), "Table"):
        table = constant(after.inputs[1])
        assert table is not None
        if table.dtype == np.uint8 and np.array_equal(table, IDENTITY.clip(table[0], table[-1])):
            low, high, codes = int(table.min()), int(table.max()), after.outputs[0]
    return RowQuantizer(factors, step if divisor is None else divisor, zero, low, high), codes


def read_grid(node: ir.Node) -> tuple[float, int] | None:
    """The step and the zero point of a Q from float32 to uint8 that our kernels can repeat."""
    if not matches(node, "QuantizeLinear"):
        return None
    step, zero = (constant(operand(node, place)) for place in (1, 2))
    if step is None or zero is None or step.size != 1:
        return None
    if zero.dtype != np.uint8 or not rounds_as_we_do():
        return None
    return step.item(), zero.item()


@functools.cache
def rounds_as_we_do() -> bool:
    """Whether onnxruntime's Q divides, rounds ties to even, and gives NaN the lowest code."""
    step = np.float32(0.3)
    ties = (np.arange(-110, 160, dtype=np.float32) + 0.5) * step
    near = [np.nextafter(ties, side) for side in (-99, 99)]
    x = np.concatenate([np.full(1, np.nan, np.float32), ties, *near])
    expected = (np.rint(np.nan_to_num(x / step, nan=-101)) + 101).clip(0, 255)
    probe = ir.from_proto(onnx.parser.parse_model(_PROBE))
    return np.array_equal(run_once(probe, {"x": x}, intra_op_num_threads=1)["y"], expected)
