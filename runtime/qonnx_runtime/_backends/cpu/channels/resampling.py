"""Read the nodes that change the size of an image of codes: pools, resizes and pixel shuffles."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, operand, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.channels.views import View
from qonnx_runtime._backends.layers.codes import Codes
from qonnx_runtime._backends.layers.pool import POOLS, read_pool
from qonnx_runtime._backends.matching.forms import maker, matches
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import noting_reason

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
    # The order in which the kernel wants the input's channels.
    order: np.ndarray | None = None
    gives_planes: bool = False

    @property
    def spread(self) -> int:
        """Over how many pixels it spreads the channels of one."""
        return self.attributes["rows"] ** 2 if self.attributes.get("mode") == _TO_PIXELS else 1


def read_resampling(node: ir.Node, x: View, backend: Backend) -> Resampling | None:
    if x.levels.dtype != np.uint8 or len(node.outputs) != 1 or not matches(node, node.op_type):
        return None
    if node.op_type == "Resize":
        return _resize(node, x)
    if node.op_type == "DepthToSpace" and not x.is_last:
        return _depth_to_space(node, len(x.sources))
    with noting_reason(node):
        if node.op_type in POOLS.split() and not x.is_last:
            pool = read_pool(node, backend)
            return None if pool.operator.channels_last else Resampling(pool.kernel, pool.attributes)
    return None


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
    return Resampling("SpreadPixels", attributes)


def _depth_to_space(node: ir.Node, depth: int) -> Resampling | None:
    side = node.attributes.get_int("blocksize", 0)
    if not 0 < side <= _LARGEST_FACTOR or depth % side**2:
        return None
    attributes, channels = {"rows": side, "columns": side, "mode": _TO_PIXELS}, depth // side**2
    if node.attributes.get_string("mode", "DCR") == "DCR":
        return Resampling("SpreadPixels", attributes)
    if _leaves_as_planes(node.outputs[0]):
        return Resampling("SpreadPixels", attributes | {"mode": _TO_PLANES}, None, True)
    return Resampling("SpreadPixels", attributes, np.arange(depth).reshape(channels, -1).T.ravel())


def _leaves_as_planes(value: ir.Value) -> bool:
    """Whether it only goes to the model's result."""
    steps = ("DequantizeLinear", "QuantizeLinear", "Table", "Clip")
    return all(
        node.op_type in steps and _leaves_as_planes(node.outputs[0]) for node in value.consumers()
    )


@fusion(Op("DepthToSpace", Op("DequantizeLinear", "codes", name="real")), "SpreadPixels")
def shuffle_codes(found: Match, _: Backend) -> None:
    """DQ -> DepthToSpace becomes DepthToSpace -> DQ, which moves a quarter of the bytes."""
    node, source = found.node, maker(found["real"])
    grid, builder = Codes.of(source).grid(), Builder(node, node.name or node.op_type)
    moved = builder.node("codes", "DepthToSpace", [found["codes"]], "", **node.attributes)
    moved.type, moved.shape = ir.TensorType(grid.dtype), found.result.shape
    inputs = [moved, *source.inputs[1:]]
    replace(
        found.result,
        builder.node("real", source.op_type, inputs, source.domain, **source.attributes),
    )
