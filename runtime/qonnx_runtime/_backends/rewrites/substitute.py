"""What the rewrites share: reading a constant operand, and putting a kernel in place."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, replace
from qonnx_runtime._backends.inference.sizes import may_be_one, sizes_of
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.matching import made_by

CALLS = "qonnx_calls"
IDENTITY = np.arange(256, dtype=np.uint8)


def is_kernel(node: ir.Node | None, *kernels: str) -> TypeGuard[ir.Node]:
    return node is not None and node.domain == KERNEL_DOMAIN and node.op_type in kernels


def keeps_shape(array: np.ndarray, x: ir.Value) -> bool:
    """Whether broadcasting `array` against `x` is sure to leave the shape of `x` as it is."""
    if array.ndim == 0:
        return True
    if (sizes := sizes_of(x)) is None or array.ndim > len(sizes):
        return False
    pairs = zip(reversed(array.shape), reversed(sizes), strict=False)
    return all(own == 1 or not may_be_one(size) for own, size in pairs)


def undo(value: ir.Value, op_type: str) -> tuple[ir.Value, np.ndarray] | None:
    """`(x, c)` if `value` is `op_type(x, c)`, for a float32 constant that keeps the shape."""
    if (node := made_by(value, op_type)) is None:
        return None
    x, array = first_input(node), constant(node.inputs[1])
    if array is None and op_type in ("Add", "Mul") and node.inputs[1] is not None:
        x, array = node.inputs[1], constant(x)
    if array is None or array.dtype != np.float32 or not keeps_shape(array, x):
        return None
    return x, array


def substitute(
    result: ir.Value,
    kernel: str,
    operands: Sequence[ir.Value | None],
    constants: Mapping[str, np.ndarray] | None = None,
    replaced: Sequence[ir.Node] = (),
    **attributes: Any,
) -> None:
    """Compute `result` as `kernel(*operands, *constants)`.

    The node is named after the function call that `replaced` came from, or else the last node.
    """
    last = result.producer()
    assert last is not None
    assert last.graph is not None
    names = [node.name or node.op_type for node in (*replaced, last)]
    callers = (name.rpartition("/")[0] for name in names)
    name = next((caller for caller in callers if caller in last.graph.meta[CALLS]), names[-1])
    builder = Builder(last, name)
    inputs = [builder.constant(role, array) for role, array in (constants or {}).items()]
    output = builder.node(kernel, kernel, [*operands, *inputs], KERNEL_DOMAIN, **attributes)
    node = output.producer()
    assert node is not None
    node.name = name
    replace(result, output)
