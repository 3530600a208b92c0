"""Give what onnxruntime leaves of a PACT body to one kernel.

    [Sub low] -> [Div step] -> [Add half] -> Floor -> [Clip] -> Q(1, 0) -> DQ -> [Add offset]

The optimizer drops the bracketed steps that do nothing. Where it fused the DQ into an integer
layer, the kernel stops at the codes.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    constant,
    first_input,
    operand,
    scalar,
)
from qonnx_runtime._backends.rewrites.matching import made_by, matches, next_step
from qonnx_runtime._backends.rewrites.substitute import substitute, undo

_ZERO, _ONE = np.zeros((), np.float32), np.ones((), np.float32)
_CODE_TYPES = {ir.DataType.UINT8: 255, ir.DataType.UINT16: 65535}


def substitute_pact(graph: ir.Graph) -> None:
    for node in graph:
        if matches(node, "QuantizeLinear"):
            _substitute_at(node)


def _substitute_at(quantize: ir.Node) -> None:
    codes = quantize.outputs[0]
    if codes.dtype not in _CODE_TYPES or scalar(quantize.inputs[1]) != 1:
        return
    if operand(quantize, 2) is not None and scalar(quantize.inputs[2]) != 0:
        return
    x, top = first_input(quantize), float(_CODE_TYPES[codes.dtype])
    if (clip := made_by(x, "Clip")) is not None:
        bottom, clipped_top = scalar(operand(clip, 1)), scalar(operand(clip, 2))
        if bottom != 0 or clipped_top is None or not 0 <= clipped_top <= top or clipped_top % 1:
            return
        x, top = first_input(clip), clipped_top
    if (floor := made_by(x, "Floor")) is None:
        return
    x, half = first_input(floor), _ZERO
    if (match := undo(x, "Add")) is not None and match[1].size == 1:
        x, half = match
    x, step = undo(x, "Div") or (x, _ONE)
    x, low = undo(x, "Sub") or (x, _ZERO)

    kernel, result = "PactCodes", codes
    parameters = {"low": low, "step": step}
    attributes = {"half": half.item(), "top": float(top)}
    if (levels := _levels(codes)) is not None:
        kernel = "Pact"
        result, parameters["scale"], parameters["offset"], attributes["zero"] = levels
    elif codes.dtype != ir.DataType.UINT8:
        return
    if (channels := _along_one_axis(parameters)) is not None:
        axis, vectors = channels
        substitute(result, kernel, [x], vectors, [floor], axis=axis, **attributes)


def _levels(codes: ir.Value) -> tuple[ir.Value, np.ndarray, np.ndarray, float] | None:
    """The float result, its scale, offset and zero point, if only a DQ reads `codes`."""
    if (node := next_step(codes, "DequantizeLinear")) is None:
        return None
    result, scale = node.outputs[0], constant(node.inputs[1])
    zero = _ZERO if operand(node, 2) is None else constant(node.inputs[2])
    if scale is None or zero is None or (zero != zero.flat[0]).any():
        return None
    # A negative scale gives -0, which the kernel's added offset would turn into +0.
    if not (scale > 0).all():
        return None
    if scale.size == 1:
        scale = scale.reshape(())
    elif codes.shape is None:
        return None
    else:
        rank = len(codes.shape)
        scale = scale.reshape(-1, *[1] * (rank - 1 - node.attributes.get_int("axis", 1) % rank))
    offset = _ZERO
    if (add := next_step(result)) is not None and (match := undo(add.outputs[0], "Add")):
        result, offset = add.outputs[0], match[1]
    return result, scale, offset, float(zero.flat[0])


def _along_one_axis(arrays: dict[str, np.ndarray]) -> tuple[int, dict[str, np.ndarray]] | None:
    """The axis along which `arrays` vary, counted from the end, and each as a vector."""
    shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] != 1] or [-1]
    if len(axes) > 1:
        return None
    return axes[0], {role: np.broadcast_to(a, shape).flatten() for role, a in arrays.items()}
