"""Give a MatMulNBits that rounds its input to `BlockLinear`. The provider's own would not round."""

import numpy as np

from qonnx_core.graph.layers import BLOCK_PRODUCT
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.layers.blocks import read_block_layer
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.substitute import substitute


@fusion(Op(BLOCK_PRODUCT, "x"), "BlockLinear")
def block_products(found: Match, backend: Backend) -> None:
    layer, x = read_block_layer(found.node, backend), found["x"]
    width = layer.codes.shape[1]
    bias = np.full(width, -0.0, np.float32) if layer.bias is None else layer.bias
    # The factors and the second `x` are for steps that only the CPU's kernel has.
    inputs = x, layer.codes, bias, np.ones(width, np.float32), layer.scale, layer.zero, x
    attributes = {"results": 1, "widths": [width], "activation": 0, **layer.attributes}
    substitute(found.result, "BlockLinear", inputs, attributes)
