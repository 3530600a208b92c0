"""Shorten the float steps that stand between the matrix products of a transformer."""

import functools

import numpy as np
import onnx.parser
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, is_op, only_consumer, operand, producer
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, substitute, undo
from qonnx_runtime._stock import open_session

# The kernel takes one row at a time.
_LEAST_WIDTH = 16
_PROBE = """<ir_version: 10, opset_import: ["" : 21]>
probe (float[n] x) => (uint8[n] y) <float step = {0.3}, uint8 zero = {101}>
{ y = QuantizeLinear (x, step, zero) }"""


def substitute_transformer_steps(graph: ir.Graph) -> None:
    for node in graph:
        if is_op(node, "QuantizeLinear"):
            _substitute_smoothing(node)
        elif is_op(node, "Where"):
            _substitute_nan_guard(node)


def _substitute_smoothing(quantize: ir.Node) -> None:
    """Mul by a factor for each feature -> Q"""
    scaled, (step, zero) = first_input(quantize), (constant(operand(quantize, i)) for i in (1, 2))
    if step is None or zero is None or step.size != 1 or quantize.attributes.get_int("precision"):
        return
    if (step.dtype, zero.dtype) != (np.float32, np.uint8) or not only_consumer(scaled):
        return
    if (match := undo(scaled, "Mul")) is None:
        return
    x, factors = match
    if factors.size >= _LEAST_WIDTH and factors.size == factors.shape[-1] and _rounds_as_we_do():
        constants = {"factors": factors.ravel(), "table": IDENTITY}
        attributes = {"step": step.item(), "zero": zero.item()}
        substitute(quantize.outputs[0], "ScaledCodes", [x], constants, **attributes)


@functools.cache
def _rounds_as_we_do() -> bool:
    """Whether onnxruntime's Q divides, rounds ties to even, and gives NaN the lowest code."""
    step = np.float32(0.3)
    ties = (np.arange(-110, 160, dtype=np.float32) + 0.5) * step
    near = [np.nextafter(ties, side) for side in (-99, 99)]
    x = np.concatenate([np.full(1, np.nan, np.float32), ties, *near])
    expected = (np.rint(np.nan_to_num(x / step, nan=-101)) + 101).clip(0, 255)
    session = open_session(ir.from_proto(onnx.parser.parse_model(_PROBE)), intra_op_num_threads=1)
    return np.array_equal(session.run(None, {"x": x})[0], expected)


def _substitute_nan_guard(where: ir.Node) -> None:
    """Where(IsNaN(p), 0, p), which PyTorch's exporter writes after the Softmax of attention."""
    test, fill, p = producer(where.inputs[0], "IsNaN"), constant(where.inputs[1]), where.inputs[2]
    # onnxruntime's Where need not keep the sign of -0, which a Softmax never gives.
    if test is None or fill is None or test.inputs[0] is not p or not producer(p, "Softmax"):
        return
    if fill.dtype == np.float32 and fill.ndim <= 1 and fill.tobytes() == bytes(4):
        substitute(where.outputs[0], "NanToZero", [p])
