"""The functions of the domain `qonnx_ops`. Their bodies are standard ONNX.

onnxruntime inlines them, drops the steps that do nothing, and fuses their Q and DQ nodes with
the layers around. Each quantizer calls its integer tensor `codes`, which is where parity looks.
"""

# onnxscript reads these bodies as ONNX, not as Python. A bare number would become a CastLike,
# about which onnxruntime warns on every load.
# mypy: ignore-errors

import functools
from typing import TypeVar, Union

import onnx
from onnxscript import FLOAT, UINT8, UINT16, script
from onnxscript import opset21 as op
from onnxscript.values import Opset

from qonnx_core.graph.functions import DOMAIN, DOMAIN_VERSION

OPSET = 21
_OURS = Opset(DOMAIN, DOMAIN_VERSION)

Code = TypeVar("Code", bound=Union[UINT8, UINT16])  # noqa: UP007 (onnxscript reads no `|`)


@script(_OURS, default_opset=op)
def PACT(
    x: FLOAT,
    low: FLOAT,
    step: FLOAT,
    zero: Code,
    scale: FLOAT,
    zero_point: Code,
    offset: FLOAT,
    half: float,
    top: float,
    axis: int,
) -> FLOAT:
    """(clip(floor((x - low) / step + half), 0, top) - zero_point) * scale + offset

    `zero` is 0, and sets the type of the codes.
    """
    steps = (x - low) / step
    whole = op.Floor(steps + op.Constant(value_float=half))
    clipped = op.Clip(whole, op.Constant(value_float=0.0), op.Constant(value_float=top))
    codes = op.QuantizeLinear(clipped, op.Constant(value_float=1.0), zero)
    return op.DequantizeLinear(codes, scale, zero_point, axis=axis) + offset


@script(_OURS, default_opset=op)
def PACTNearest(
    x: FLOAT,
    step: FLOAT,
    shift: UINT8,
    bottom: UINT8,
    top: UINT8,
    scale: FLOAT,
    zero_point: UINT8,
    offset: FLOAT,
) -> FLOAT:
    """PACT that rounds ties to even. After an integer layer, the bias makes up for any other."""
    unclipped = op.QuantizeLinear(x, step, shift)
    codes = op.Clip(unclipped, bottom, top)
    return op.DequantizeLinear(codes, scale, zero_point) + offset


@script(_OURS, default_opset=op)
def HardSigmoid(x: FLOAT) -> FLOAT:
    """PyTorch's own arithmetic. The standard operator differs from it in the last bits."""
    six = op.Constant(value_float=6.0)
    return op.Clip(x + op.Constant(value_float=3.0), op.Constant(value_float=0.0), six) / six


@script(_OURS, default_opset=op)
def HardSwish(x: FLOAT) -> FLOAT:
    """PyTorch's own arithmetic. The standard operator differs from it in the last bits."""
    six = op.Constant(value_float=6.0)
    return x * op.Clip(x + op.Constant(value_float=3.0), op.Constant(value_float=0.0), six) / six


@functools.cache
def function_body(name: str) -> onnx.FunctionProto:
    functions = {each.name: each for each in (PACT, PACTNearest, HardSigmoid, HardSwish)}
    return functions[name].to_function_proto()
