"""Read the nodes that change the size of an image of codes: pools, resizes and pixel shuffles."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, operand, replace, scalar
from qonnx_runtime._backends.cpu.channel_views import View
from qonnx_runtime._backends.rewrites.convolutions import read_average_pool, read_pool
from qonnx_runtime._backends.rewrites.matching import made_by, matches

_REPEAT, _TO_PIXELS, _TO_PLANES = range(3)
# By a whole factor, each of these pairs repeats every pixel.
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (coordinates, rounding)
        for coordinates in ("half_pixel", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
_LARGEST_FACTOR = 32


class Resampling(NamedTuple):
    kernel: str
    attributes: dict[str, Any]
    channels: int
    # The order in which the kernel wants the input's channels.
    order: np.ndarray | None = None
    gives_planes: bool = False


def read_resampling(node: ir.Node, x: View) -> Resampling | None:
    if x.levels.dtype != np.uint8 or len(node.outputs) != 1 or not matches(node, node.op_type):
        return None
    if node.op_type == "Resize":
        return _resize(node, x)
    if node.op_type == "DepthToSpace" and not x.is_last:
        return _depth_to_space(node, len(x.sources))
    is_last = node.op_type == "NhwcMaxPool" or bool(node.attributes.get_int("channels_last"))
    if is_last != x.is_last:
        return None
    attributes = None
    if node.op_type in ("MaxPool", "NhwcMaxPool"):
        kernel, attributes = "IntegerMaxPool", read_pool(node)
    elif node.op_type in ("QLinearAveragePool", "QLinearGlobalAveragePool"):
        kernel, attributes = node.op_type.replace("QLinear", "Integer"), _average(node)
    return None if attributes is None else Resampling(kernel, attributes, len(x.sources))


def _average(node: ir.Node) -> dict[str, Any] | None:
    names = ("x_scale", "x_zero", "y_scale", "y_zero")
    values = [0 if value is None else scalar(value) for value in (*node.inputs[1:], None)[:4]]
    grids: dict[str, Any] = dict(zip(names, values, strict=True))
    if None in values or not all(1e-15 < grids[name] < 1e15 for name in names[::2]):
        return None
    if node.op_type == "QLinearGlobalAveragePool":
        return grids
    return None if (pool := read_average_pool(node)) is None else grids | pool


def _resize(node: ir.Node, x: View) -> Resampling | None:
    text = node.attributes.get_string
    how = (
        text("coordinate_transformation_mode", "half_pixel"),
        text("nearest_mode", "round_prefer_floor"),
    )
    if how not in _REPEATING:
        return None
    scales = constant(operand(node, 2))
    if scales is None or scales.size != 4:
        return None
    batch, channels = scales[[0, x.axis]]
    rows, columns = np.delete(scales, [0, x.axis])
    if (batch, channels) != (1, 1) or not {rows, columns} <= {*range(1, _LARGEST_FACTOR + 1)}:
        return None
    attributes = {"rows": int(rows), "columns": int(columns), "mode": _REPEAT}
    return Resampling("SpreadPixels", attributes, len(x.sources))


def _depth_to_space(node: ir.Node, depth: int) -> Resampling | None:
    side = node.attributes.get_int("blocksize", 0)
    if not 0 < side <= _LARGEST_FACTOR or depth % side**2:
        return None
    attributes, channels = {"rows": side, "columns": side, "mode": _TO_PIXELS}, depth // side**2
    if node.attributes.get_string("mode", "DCR") == "DCR":
        return Resampling("SpreadPixels", attributes, channels)
    if _leaves_as_planes(node.outputs[0]):
        return Resampling("SpreadPixels", attributes | {"mode": _TO_PLANES}, channels, None, True)
    return Resampling(
        "SpreadPixels", attributes, channels, np.arange(depth).reshape(channels, -1).T.ravel()
    )


def _leaves_as_planes(value: ir.Value) -> bool:
    """Whether it only goes to the model's result."""
    steps = ("DequantizeLinear", "QuantizeLinear", "Table", "Clip")
    return all(
        node.op_type in steps and _leaves_as_planes(node.outputs[0]) for node in value.consumers()
    )


def shuffle_codes(graph: ir.Graph) -> None:
    """DQ -> DepthToSpace becomes DepthToSpace -> DQ, which moves a quarter of the bytes."""
    for node in graph:
        source = (
            made_by(node.inputs[0], "DequantizeLinear") if matches(node, "DepthToSpace") else None
        )
        if source is None or scalar(source.inputs[1]) is None:
            continue
        if (codes := source.inputs[0]) is None or codes.dtype != ir.DataType.UINT8:
            continue
        builder = Builder(node, node.name or node.op_type)
        moved = builder.node("codes", "DepthToSpace", [codes], "", **node.attributes)
        moved.type, inputs = codes.type, [moved, *source.inputs[1:]]
        replace(
            node.outputs[0],
            builder.node("real", source.op_type, inputs, source.domain, **source.attributes),
        )
