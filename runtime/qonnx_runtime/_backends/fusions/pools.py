"""Give pooling over the two axes of an image of codes to our kernels."""

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import requantized, substitute_on_codes
from qonnx_runtime._backends.layers.pool import POOLS, read_pool
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require


@fusion(Op(POOLS), "IntegerMaxPool")
def pools(found: Match, backend: Backend) -> None:
    operator, kernel, attributes, grids = read_pool(found.node, backend)
    require(operator.channels_last or not backend.same_bits, "its input has the channels first")
    x, rank = operator.operands[0].value, 0 if operator.channels_last else 4
    if operator.kind == "MaxPool":
        # Quantizing keeps the order of values, so it may come before the maximum.
        x = requantized(found.node, x, *grids)
    substitute_on_codes(found.node, operator.result, kernel, [x], [], attributes, rank)
