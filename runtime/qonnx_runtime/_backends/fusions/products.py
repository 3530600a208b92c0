"""Give integer matrix products to the kernels of 1x1 convolutions."""

from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.fusions.adapters import substitute_on_codes
from qonnx_runtime._backends.layers.dense import Layer, read_layer
from qonnx_runtime._backends.layers.operators import forms_of
from qonnx_runtime._backends.matching.patterns import Match, Op, fusion
from qonnx_runtime._backends.matching.reasons import require
from qonnx_runtime._backends.matching.substitute import IDENTITY, Attributes


@fusion(Op(forms_of("MatMul")), "IntegerMatMul")
def products(found: Match, backend: Backend) -> None:
    layer = read_layer(found.node, backend).with_float_steps()
    require(layer.x.scale is None, "it computes its input's scale as the model runs")
    require(not layer.gives_sums, "its sums are not cast to float32 right away")
    write_product(layer, layer.zero_points(backend))


def write_product(layer: Layer, attributes: Attributes) -> None:
    kernel = "IntegerMatMul" if layer.y else "IntegerMatMulToFloat"
    constants = [
        layer.weights,
        layer.scale,
        layer.offset,
        IDENTITY if layer.y else layer.float_bias,
    ]
    substitute_on_codes(layer.node, layer.result, kernel, [layer.x.value], constants, attributes)
