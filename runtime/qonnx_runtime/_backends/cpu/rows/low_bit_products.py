"""Give a product of weights and codes of one or two bits to the kernel that can look it up."""

import dataclasses

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, first_input
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.rows.integer_products import read_product_layer
from qonnx_runtime._backends.fusions.products import write_product
from qonnx_runtime._backends.layers.codes import Codes
from qonnx_runtime._backends.layers.operators import forms_of
from qonnx_runtime._backends.matching.forms import made_by
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require

# As LowBit in custom_ops/cpu/conv has it, for codes and for the weights of a channel.
_MOST_LEVELS = 4


@fusion(Op(forms_of("MatMul")), "IntegerMatMul")
def low_bit_products(found: Match, backend: Backend) -> None:
    if _levels_of(first_input(found.node)) > _MOST_LEVELS:
        return
    layer = read_product_layer(found.node, backend)
    changes = np.count_nonzero(np.diff(np.sort(layer.weights, 0), axis=0), 0)
    require(changes.max() < _MOST_LEVELS and not layer.gives_sums, "its weights have more bits")
    scale = layer.scale * layer.x.scales()
    layer = dataclasses.replace(layer, x=Codes(layer.x.value, None, layer.x.zero), scale=scale)
    write_product(layer, layer.zero_points(backend))


def _levels_of(codes: ir.Value) -> int:
    """One more than the largest code, as far as that is sure."""
    if move := made_by(codes, "DequantizeLinear", "Reshape", "Flatten", "Transpose"):
        return _levels_of(first_input(move))
    if (lookup := made_by(codes, "Table")) and (table := constant(lookup.inputs[1])) is not None:
        return int(table.view(np.uint8).max()) + 1
    pact = made_by(codes, "PactCodes")
    return int(pact.attributes["top"].as_float()) + 1 if pact else 256
