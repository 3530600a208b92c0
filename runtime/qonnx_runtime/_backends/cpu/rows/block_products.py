"""Give a MatMulNBits that rounds its input to `BlockLinear`, with the SiLU gate before it."""

import onnx_ir as ir

from qonnx_core.graph.edits import first_input
from qonnx_core.graph.layers import BLOCK_PRODUCT
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.rows.product import Product, product_fusion
from qonnx_runtime._backends.inference.sizes import have_one_shape
from qonnx_runtime._backends.layers.blocks import read_block_layer
from qonnx_runtime._backends.matching.patterns import Op

_SILUS = (
    Op("QuickGelu", "x", once=True, alpha=1),
    Op("Mul", "x", Op("Sigmoid", "x", once=True), once=True),
)
_GATES = [Op("Mul", silu, "gated", once=True) for silu in _SILUS]


def _read(node: ir.Node, backend: Backend) -> Product:
    layer = read_block_layer(node, backend)
    x = gated = first_input(node)
    gate = next((found for form in _GATES if (found := form.match(x))), None)
    if is_gated := gate is not None and have_one_shape(gate["x"], gate["gated"]):
        assert gate is not None
        x, gated = gate["x"], gate["gated"]
    parameters, attributes = [layer.scale, layer.zero], {"is_gated": int(is_gated)}
    attributes |= layer.attributes
    result = node.outputs[0]
    return Product(
        node, "BlockLinear", x, layer.codes, parameters, (gated,), attributes, result, layer.bias
    )


block_products = product_fusion(BLOCK_PRODUCT, "BlockLinear", _read)
