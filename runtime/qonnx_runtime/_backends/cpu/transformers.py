"""The rewrites for matrix products and for the float steps between them, in their order."""

import onnx_ir as ir

from qonnx_core.graph.edits import first_input, only_consumer
from qonnx_runtime._backends.cpu.attention import substitute_attention, unguarded
from qonnx_runtime._backends.cpu.grouped_products import substitute_grouped_products
from qonnx_runtime._backends.cpu.integer_products import (
    read_integer_product,
    split_dynamic_products,
)
from qonnx_runtime._backends.cpu.layouts import shorten_layouts
from qonnx_runtime._backends.cpu.normalization import split_skips, substitute_normalizations
from qonnx_runtime._backends.cpu.product import substitute_products
from qonnx_runtime._backends.cpu.rotary import substitute_rotary
from qonnx_runtime._backends.cpu.row_quantizer import read_grid
from qonnx_runtime._backends.rewrites.matching import matches
from qonnx_runtime._backends.rewrites.substitute import IDENTITY, substitute, undo

# The kernel takes one row at a time.
_LEAST_WIDTH = 16


def substitute_transformer_steps(graph: ir.Graph, same_bits: bool, threads: int) -> None:
    shorten_layouts(graph)
    split_dynamic_products(graph)
    if not same_bits:
        substitute_attention(graph)
    norms = split_skips(graph, same_bits)
    substitute_grouped_products(graph, same_bits, threads)
    substitute_products(graph, read_integer_product, same_bits)
    substitute_normalizations(norms if same_bits else graph, in_order=same_bits)
    substitute_rotary(graph)
    for node in graph:
        if matches(node, "QuantizeLinear"):
            _substitute_smoothing(node)
        elif (p := unguarded(node.outputs[0])) is not None:
            substitute(node.outputs[0], "NanToZero", [p])


def _substitute_smoothing(quantize: ir.Node) -> None:
    """Mul by a factor for each feature -> Q"""
    scaled = first_input(quantize)
    if not only_consumer(scaled) or (match := undo(scaled, "Mul")) is None:
        return
    x, factors = match
    if factors.size < _LEAST_WIDTH or factors.size != factors.shape[-1]:
        return
    if (grid := read_grid(quantize)) is not None:
        constants = {"factors": factors.ravel(), "table": IDENTITY}
        substitute(quantize.outputs[0], "ScaledCodes", [x], constants, step=grid[0], zero=grid[1])
