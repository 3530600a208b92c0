"""Give onnxruntime's sums and products of uint8 codes to our kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import scalar
from qonnx_core.graph.traits import MICROSOFT
from qonnx_runtime._backends.library import KERNEL_DOMAIN, instruction_set
from qonnx_runtime._backends.rewrites.matching import matches
from qonnx_runtime._backends.rewrites.missed import decline
from qonnx_runtime._backends.rewrites.probe import Probe
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, substitute

_KERNELS = {"QLinearAdd": ("IntegerAdd", "add"), "QLinearMul": ("IntegerMul", "mul")}
# Well inside what the kernels accept.
_LARGEST_RATIO = 4096
# With these, many results lie next to a tie, so that any other order of the steps moves some.
_TELLING_SCALES = {
    "QLinearAdd": ((0.1, 0.3, 0.6), (0.7, 0.1, 1.4), (0.03, 0.05, 0.1)),
    "QLinearMul": ((0.1, 0.3, 3.0), (0.7, 0.1, 4.2), (0.03, 0.05, 0.3)),
}


def substitute_code_arithmetic(graph: ir.Graph, must_match: bool) -> None:
    """With `must_match`, only if this machine's onnxruntime rounds as our kernels do."""
    for node in graph:
        if not matches(node, *_KERNELS):
            continue
        if (attributes := kernel_attributes(node.op_type, node.inputs)) is None:
            decline(node, "its codes are int8, or its scales are computed or far apart")
        elif must_match and not _rounds_as_we_do(node.op_type, instruction_set()):
            decline(node, "onnxruntime rounds it otherwise on this CPU")
        else:
            kernel, operands = _KERNELS[node.op_type][0], [node.inputs[0], node.inputs[3]]
            substitute(node.outputs[0], kernel, operands, {"table": IDENTITY}, **attributes)


def kernel_attributes(op_type: str, inputs: Sequence[ir.Value | None]) -> dict[str, Any] | None:
    """For a QLinearAdd or a QLinearMul on `inputs`, if a kernel can stand in for it."""
    if op_type not in _KERNELS or ir.DataType.UINT8 not in (v and v.dtype for v in inputs):
        return None
    scales = [scalar(inputs[place]) or 0.0 for place in (1, 4, 6)]
    zeros = [
        0 if (value := (*inputs, None)[place]) is None else scalar(value) for place in (2, 5, 7)
    ]
    a, b, y = scales
    largest = a * b if op_type == "QLinearMul" else a + b
    if None in zeros or not all(1e-15 < s < 1e15 for s in scales) or largest > _LARGEST_RATIO * y:
        return None
    step = _KERNELS[op_type][1]
    return {
        f"{step}_{side}_{role}": value
        for role, values in (("scale", scales), ("zero", zeros))
        for side, value in zip("aby", values, strict=True)
    }


@functools.cache
def _rounds_as_we_do(op_type: str, _instruction_set: str) -> bool:
    """On every pair of codes, whichever operand is broadcast."""
    probe, uint8 = Probe({"": 21, MICROSOFT: 1, KERNEL_DOMAIN: 1}), ir.DataType.UINT8
    a, b, table = probe.input("a", uint8), probe.input("b", uint8), probe.constant(IDENTITY)
    results = []
    for scales in _TELLING_SCALES[op_type]:
        grids = [
            probe.constant(np.array(number))
            for pair in zip(np.array(scales, "f"), np.array([121, 7, 100], "u1"), strict=True)
            for number in pair
        ]
        inputs = [a, *grids[:2], b, *grids[2:]]
        attributes = kernel_attributes(op_type, inputs)
        kernel = ir.node(_KERNELS[op_type][0], [a, b, table], attributes, domain=KERNEL_DOMAIN)
        results += [probe.add(ir.node(op_type, inputs, domain=MICROSOFT)), probe.add(kernel)]
    session = probe.open([(value, uint8) for value in results])
    row, column = IDENTITY[None], IDENTITY[:, None]
    full = [np.ascontiguousarray(each) for each in np.broadcast_arrays(row, column)]
    runs = [session.run(None, {"a": x, "b": y}) for x, y in (full, (row, column), (column, row))]
    return all(np.array_equal(run[::2], run[1::2]) for run in runs)
