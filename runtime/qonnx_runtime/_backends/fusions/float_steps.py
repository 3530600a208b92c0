"""Let a convolution with a float result take the steps up to the next Q, and so give codes.

It can then be part of a block, like a layer that onnxruntime has fused with its Q.
"""

import enum

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import reordered, transposed
from qonnx_runtime._backends.fusions.quantizers import can_quantize
from qonnx_runtime._backends.layers.codes import UINT8, UINT16, CodeGrid, Codes
from qonnx_runtime._backends.layers.windows import to_first, to_last, transposed_from
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import present, require
from qonnx_runtime._backends.matching.substitute import IDENTITY, add_kernel, attributes_of

# As FloatSteps in custom_ops/jobs/convolution.h has them.
_Kind = enum.IntEnum("_Kind", "Mul Div Add Max Min HardSigmoid HardSwish SixfoldSwish", start=0)
_MOST_STEPS = 8
_Line = tuple[np.ndarray, np.ndarray]
_Steps = list[tuple[_Kind, np.ndarray | float]]


@fusion(Op("IntegerConvToFloat", "x", Const("weights"), Const("scale"), Const("bias")))
def float_steps(found: Match, backend: Backend) -> None:
    """IntegerConvToFloat -> [steps on each value] -> Q -> [Table]"""
    layer, weights, steps = found.node, found.array("weights"), _Steps()
    chain = Chain(found.result, len(weights), weights.ndim - 2, weights.ndim)
    while own := _steps_at(_past_transpose(chain)):
        steps += own
        chain.advance()
    grid = Codes.of(present(chain.take("QuantizeLinear"), "no Q follows")).grid(UINT8, UINT16)
    require(
        len(steps) + (not backend.same_bits) < _MOST_STEPS and can_quantize(backend),
        "the kernel cannot take its steps",
    )
    line = found.array("scale"), found.array("bias")
    steps.append((_Kind.Div, float(grid.scale)))
    if not backend.same_bits:
        line, steps = _shortened(line, steps, grid)
    gives_words = grid.dtype == UINT16
    if gives_words:
        require(_past_transpose(chain).take("WordBytes"), "no layer takes its codes")
    table = IDENTITY if gives_words else _past_transpose(chain).take_table()
    has_planes = _past_transpose(chain).later_axes

    rows = [*line, *(numbers for _, numbers in steps)]
    numbers = np.array([np.full(len(weights), row) for row in rows], np.float32)
    attributes = attributes_of(layer) | {"has_steps": 1, "gives_words": int(gives_words)}
    attributes |= {"y_zero": grid.zero, "steps": [int(kind) for kind, _ in steps]}
    inputs = [*layer.inputs[:2], numbers, np.zeros(0, np.int32), table]
    (codes,) = add_kernel(layer, "IntegerConv", inputs, attributes)
    codes.type, codes.shape = (
        ir.TensorType(UINT8),
        reordered(found.result.shape, to_last(chain.rank)),
    )
    replace(chain.value, transposed(layer, codes, to_first(chain.rank)) if has_planes else codes)


def _shortened(line: _Line, steps: _Steps, grid: CodeGrid) -> tuple[_Line, _Steps]:
    """The steps after the last curve become one line, less the clamps that saturation repeats."""
    low, high = -grid.zero, np.iinfo(grid.dtype.numpy()).max - grid.zero
    slope, offset, steps = np.ones(1), np.zeros(1), list(steps)
    while steps:
        kind, numbers = steps[-1]
        if kind == _Kind.Add:
            offset = offset + slope * numbers
        elif kind in (_Kind.Mul, _Kind.Div) and np.all(numbers):
            slope = slope * numbers if kind == _Kind.Mul else slope / numbers
        else:
            end = np.rint(slope * numbers + offset)
            is_idle = end <= low if kind == _Kind.Max else (end >= high) & (kind == _Kind.Min)
            if not (is_idle & (slope > 0)).all():
                break
        steps.pop()
    if steps and steps[-1][0] == _Kind.HardSwish:
        steps[-1], slope = (_Kind.SixfoldSwish, 0), slope / 6
    if steps:
        return line, [*steps, (_Kind.Mul, slope), *[(_Kind.Add, offset)] * bool(offset.any())]
    # The kernel needs a step.
    return (line[0] * slope, line[1] * slope + offset), [(_Kind.Add, 0.0)]


def _past_transpose(chain: Chain) -> Chain:
    """One that puts the channels last."""
    node = chain.is_at("Transpose")
    if node and chain.later_axes and transposed_from(node.outputs[0], to_last(chain.rank)):
        chain.later_axes = 0
        chain.advance()
    return chain


def _steps_at(chain: Chain) -> _Steps:
    """Empty unless the kernel can take the next node."""
    if node := chain.is_at("HardSigmoid", "HardSwish", "Relu"):
        return [(_Kind.Max if node.op_type == "Relu" else _Kind[node.op_type], 0)]
    pairs: list[tuple[_Kind, ir.Value | None]] = []
    if node := chain.is_at("Clip"):
        bounds = zip((_Kind.Max, _Kind.Min), node.inputs[1:], strict=False)
        pairs = [(kind, bound) for kind, bound in bounds if bound is not None]
    elif node := chain.is_at("Mul", "Add", "Div"):
        pairs = [(_Kind[node.op_type], chain.other_operand())]
    numbers = ((kind, chain.numbers(value)) for kind, value in pairs)
    steps: _Steps = [
        (k, array) for k, array in numbers if array is not None and np.isfinite(array).all()
    ]
    return steps if len(steps) == len(pairs) else []
