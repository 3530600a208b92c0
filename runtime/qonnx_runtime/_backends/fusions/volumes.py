"""Run a convolution over three axes on the kernels for two."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import reordered, transposed
from qonnx_runtime._backends.layers.codes import UINT8
from qonnx_runtime._backends.layers.dense import Layer, read_layer
from qonnx_runtime._backends.layers.operators import forms_of
from qonnx_runtime._backends.layers.windows import read_windows, to_first, to_last
from qonnx_runtime._backends.matching.forms import maker
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import IDENTITY, Input, add_kernel, name_of


@fusion(Op(forms_of("Conv")), "StackFrames")
def volumes(found: Match, backend: Backend) -> None:
    if (layer := read_layer(found.node, backend).with_float_steps()).weights.ndim == 5:
        kernel = "IntegerConv" if layer.y else "IntegerConvToFloatPixels"
        last = (layer.offset, IDENTITY) if layer.y else (layer.float_bias,)
        substitute_volume(layer, backend, kernel, (layer.scale, *last))


def substitute_volume(
    layer: Layer,
    backend: Backend,
    kernel: str,
    operands: Sequence[Input],
    zero: ir.Value | None = None,
) -> None:
    """`operands` follow the kernel's weights. `zero` is a zero point that the model computes."""
    node, weights = layer.node, layer.weights
    groups = node.attributes.get_int("group", 1)
    windows = read_windows(node, weights.shape[2:])
    attributes = layer.zero_points(backend) | {"group": groups, "channels_first": 0}
    attributes |= {"gives_pixels": 1} if zero else {}
    require(layer.x.dtype == UINT8 and layer.result.dtype != ir.DataType.INT8, "its codes are int8")
    require(layer.y or not (layer.gives_sums or layer.offset.any()), "its result is not quantized")
    is_idle = [weights.shape[2 + axis] == 1 and _has_no_steps(windows, axis) for axis in range(3)]
    if node.op_type == "QLinearConv" and groups > 1 and weights.shape[:2] == (groups, 1):
        is_flat = is_idle[0] or all(is_idle[1:])
        require(is_flat or backend.takes_depthwise_volumes, "it is depthwise over three axes")

    anchor, x = maker(layer.result), layer.x.value
    if not layer.operator.channels_last:
        x = transposed(anchor, x, to_last(5))
    shapes = _Shapes(Builder(anchor, name_of(node)))
    if all(is_idle[1:]):
        # All pixels of a frame make one row.
        flat, weights = shapes.reshaped(x, [0, 0, -1, groups * weights.shape[1]]), weights[..., 0]
        axes = [0, 1]
    elif is_idle[0]:
        flat, weights, axes = shapes.reshaped(x, [-1], (x, 2, 5)), weights[:, :, 0], [1, 2]
    else:
        settings = _along(windows, [0]) | {"kernel_shape": [weights.shape[2]]}
        settings |= {"group": groups, "zero": attributes["x_zero"]}
        (flat,) = add_kernel(anchor, "StackFrames", [x, zero] if zero else [x], settings)
        flat.type = x.type
        weights, axes = weights.swapaxes(1, 2).reshape(len(weights), -1, *weights.shape[3:]), [1, 2]
    inputs = flat, weights, *operands
    (y,) = add_kernel(anchor, kernel, inputs, attributes | _along(windows, axes), name_of(node))
    y.type = layer.result.type
    sizes = ((x, 2, 4), [len(weights)]) if axes == [0, 1] else ((y, 1, 4),)
    y = shapes.reshaped(y, (x, 0, 1), [-1], *sizes)
    if not layer.operator.channels_last:
        y.shape = reordered(layer.result.shape, to_last(5))
        y = transposed(anchor, y, to_first(5))
    replace(layer.result, y)


def _has_no_steps(windows: dict[str, Any], axis: int) -> bool:
    return windows["strides"][axis] == 1 and not any(windows["pads"][axis::3])


def _along(windows: dict[str, Any], axes: list[int]) -> dict[str, Any]:
    steps = {name: [windows[name][axis] for axis in axes] for name in ("strides", "dilations")}
    pads = [windows["pads"][side + axis] for side in (0, 3) for axis in axes]
    return windows | steps | {"pads": pads}


class _Shapes:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def reshaped(self, x: ir.Value, *parts: list[int] | tuple[ir.Value, int, int]) -> ir.Value:
        """Each part is some sizes, or a tensor and a range of its axes."""
        sizes = []
        for part in parts:
            if isinstance(part, list):
                sizes.append(self._builder.constant("sizes", np.array(part, np.int64)))
            else:
                axes = self._builder.constant("axes", np.arange(*part[1:], dtype=np.int64))
                sizes.append(self._on_sizes("Gather", [self._on_sizes("Shape", [part[0]]), axes]))
        # A GPU would compute a Concat of a constant itself, and then copy it to the host.
        shape = self._on_sizes("Concat", sizes, axis=0) if sizes[1:] else sizes[0]
        y = self._builder.node("Reshape", "Reshape", [x, shape])
        y.type = x.type
        return y

    def _on_sizes(self, op_type: str, inputs: list[ir.Value], **attributes: Any) -> ir.Value:
        sizes = self._builder.node("sizes", op_type, inputs, **attributes)
        sizes.type = ir.TensorType(ir.DataType.INT64)
        return sizes
