"""Give pooling over the two axes of an image of codes to our kernels."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input, operand
from qonnx_runtime._backends.cuda.layout import substitute_channels_last
from qonnx_runtime._backends.cuda.qdq import grid_of, requantized, source_of, target_of
from qonnx_runtime._backends.rewrites.convolutions import read_average_pool, read_pool
from qonnx_runtime._backends.rewrites.matching import matches


def substitute_pooling(graph: ir.Graph) -> None:
    for node in graph:
        if matches(node, "MaxPool") and len(node.outputs) == 1:
            _substitute_maximum(node)
        elif matches(node, "AveragePool", "GlobalAveragePool"):
            _substitute_average(node)
        elif matches(node, "ReduceMean"):
            _substitute_mean(node)


def _takes_images(node: ir.Node) -> bool:
    shape = first_input(node).shape
    return shape is not None and len(shape) == 4


def _substitute_maximum(node: ir.Node) -> None:
    """Quantizing keeps the order of values, so it may come before the maximum."""
    x, result, source, target = first_input(node), node.outputs[0], source_of(node), target_of(node)
    if (attributes := read_pool(node)) is None:
        return
    if source is not None and target is not None:
        x, result = requantized(source, target), target.outputs[0]
    if x.dtype == ir.DataType.UINT8:
        substitute_channels_last(node, result, "IntegerMaxPool", x, 4, {}, **attributes)


def _substitute_average(node: ir.Node) -> None:
    source, target = source_of(node), target_of(node)
    if source is None or target is None or not _takes_images(node):
        return
    attributes = read_average_pool(node) if node.op_type == "AveragePool" else {}
    if attributes is None:
        return
    for side, grid in (("x", grid_of(source)), ("y", grid_of(target))):
        assert grid is not None
        attributes |= {f"{side}_scale": float(grid.scale), f"{side}_zero": grid.zero}
    kernel, x = f"Integer{node.op_type}", first_input(source)
    substitute_channels_last(node, target.outputs[0], kernel, x, 4, {}, **attributes)


def _substitute_mean(node: ir.Node) -> None:
    source = source_of(node)
    if source is None or (grid := grid_of(source)) is None or not _takes_images(node):
        return
    axes = node.attributes.get_ints("axes") or constant(operand(node, 1))
    if axes is None or sorted(np.ravel(axes) % 4) != [2, 3]:
        return
    attributes: dict[str, Any] = {"scale": float(grid.scale), "zero": grid.zero}
    x, result = first_input(source), node.outputs[0]
    substitute_channels_last(node, result, "ImageMean", x, 4, {}, **attributes)
