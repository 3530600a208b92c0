"""Write a Conv with integer inputs and weights, but a float result, as ConvInteger.

That needs no quantizer after it, and beats DQ and Conv if the weights are uint8: onnxruntime has
no fast kernel for int8 ones.
"""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import Builder, first_input, replace
from qonnx_torch._export.integer_weight import IntegerWeight
from qonnx_torch._export.layer import Layer
from qonnx_torch._export.marks import Activation
from qonnx_torch._export.weight_store import Form, WeightStore, squeezed


def suits_conv_integer(layer: Layer, weight: IntegerWeight) -> bool:
    """Its kernel takes groups one at a time, and sums in int32."""
    largest_sum = 255 * int(np.abs(weight.rows).sum(axis=1).max())
    return layer.node.attributes.get_int("group", 1) == 1 and largest_sum < 2**31


def write_conv_integer(
    layer: Layer, weight: IntegerWeight, source: Activation, store: WeightStore
) -> None:
    node, grid = layer.node, source.grid
    assert layer.quantized_weight is not None
    builder = Builder(node, str(node.name))
    zero_point = builder.constant("input.zero_point", np.array(grid.zero_point, np.uint8))
    # onnxruntime cancels this Q against the DQ before it.
    inputs = [first_input(node), builder.constant("input.scale", grid.level_scale), zero_point]
    inputs = [
        builder.node("input.QuantizeLinear", "QuantizeLinear", inputs),
        store.add(node, layer.quantized_weight, weight, Form.UNSIGNED),
        zero_point,
        builder.constant("zero_point", np.uint8(weight.container(unsigned=True)[1])),
    ]
    sums = builder.node("ConvInteger", "ConvInteger", inputs, **node.attributes)
    result = builder.node("Cast", "Cast", [sums], to=ir.DataType.FLOAT)
    factors = {"Mul": ("scale", weight.scale * grid.level_scale), "Add": ("bias", layer.bias)}
    for op_type, (role, array) in factors.items():
        if array.any():
            shaped = squeezed(array.astype(np.float32).reshape(-1, *[1] * (weight.codes.ndim - 2)))
            result = builder.node(op_type, op_type, [result, builder.constant(role, shaped)])
    replace(layer.result, result)
