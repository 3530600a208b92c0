"""Give onnxruntime's sums and products of uint8 codes to our kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import scalar
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.matching import matches
from qonnx_runtime._backends.rewrites.probe import Probe
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, substitute

_KERNELS = {"QLinearAdd": ("IntegerAdd", "add"), "QLinearMul": ("IntegerMul", "mul")}
# Well inside what the kernels accept.
_LARGEST_RATIO = 4096


def substitute_code_arithmetic(model: ir.Model, must_match: bool) -> None:
    """With `must_match`, only where this machine's onnxruntime rounds as our kernels do."""
    found = {
        node: attributes
        for node in model.graph
        if matches(node, *_KERNELS) and (attributes := kernel_attributes(node.op_type, node.inputs))
    }
    for node in _matching(model, found) if must_match and found else found:
        kernel, operands = _KERNELS[node.op_type][0], [node.inputs[0], node.inputs[3]]
        substitute(node.outputs[0], kernel, operands, {"table": IDENTITY}, **found[node])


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


def _matching(model: ir.Model, found: dict[ir.Node, dict[str, Any]]) -> list[ir.Node]:
    """Those that equal our kernel on every pair of codes, whichever operand is broadcast."""
    probe, uint8 = Probe(model), ir.DataType.UINT8
    a, b, table = probe.input("a", uint8), probe.input("b", uint8), probe.constant(IDENTITY)
    results = []
    for node, attributes in found.items():
        kernel = ir.node(_KERNELS[node.op_type][0], [a, b, table], attributes, domain=KERNEL_DOMAIN)
        operands = [{0: a, 3: b}.get(place) for place in range(len(node.inputs))]
        results += [probe.copy(node, operands), probe.add(kernel)]
    session = probe.open([(value, uint8) for value in results])
    row, column = IDENTITY[None], IDENTITY[:, None]
    full = [np.ascontiguousarray(each) for each in np.broadcast_arrays(row, column)]
    runs = [session.run(None, {"a": x, "b": y}) for x, y in (full, (row, column), (column, row))]
    return [
        node
        for index, node in enumerate(found)
        if all(np.array_equal(run[2 * index], run[2 * index + 1]) for run in runs)
    ]
