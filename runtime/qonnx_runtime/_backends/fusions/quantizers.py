"""Give Q to our kernel, which takes in a table after it and gives NaN one code on every device."""

import functools

import numpy as np
import onnx_ir as ir

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.codes import Codes
from qonnx_runtime._backends.matching.forms import maker
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.probe import keeps_bits
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import IDENTITY, substitute

_PROBE = """probe (float[n] x) => (uint8[n] y) <float step = {0.3}, uint8 zero = {101}>
{ y = QuantizeLinear (x, step, zero) }"""
_CODES = Op("Table", Op("QuantizeLinear", name="codes", once=True), optional=True)


@fusion(Op("QuantizeLinear"), "QuantizeCodes")
def quantizers(found: Match, backend: Backend) -> None:
    _substitute(found.node, backend)


@fusion(Op("IntegerConv", _CODES, channels_first=1), "IntegerBlockFromFloat")
def stem_quantizers(found: Match, backend: Backend) -> None:
    """Alone it is no quicker than onnxruntime's, but a stem can run it a few rows at a time."""
    _substitute(maker(found["codes"]), backend)


def _substitute(node: ir.Node, backend: Backend) -> None:
    grid = Codes.of(node).grid()
    require(can_quantize(backend), "onnxruntime rounds it otherwise on this CPU")
    substitute(node.outputs[0], "QuantizeCodes", [node.inputs[0], IDENTITY], grid.attributes())


def can_quantize(backend: Backend) -> bool:
    """Whether our kernels may take over a Q."""
    return not backend.same_bits or _rounds_as_we_do()


@functools.cache
def _rounds_as_we_do() -> bool:
    """Whether onnxruntime's Q divides, rounds ties to even, and gives NaN the lowest code."""
    ties = (np.arange(-110, 160, dtype=np.float32) + 0.5) * np.float32(0.3)
    near = [np.nextafter(ties, side) for side in (-99, 99)]
    x = np.concatenate([np.full(1, np.nan, np.float32), ties, *near])
    return keeps_bits(quantizers, _PROBE, [{"x": x}])
