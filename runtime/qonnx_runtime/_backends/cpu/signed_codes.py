"""Let kernels for uint8 codes take int8 ones, which are the same with the top bit flipped.

The flips are tables. Between two kernels they cancel, or merge into one of them.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, first_input, operand
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.matching import matches
from qonnx_runtime._backends.rewrites.substitute import IDENTITY

_FLIP = IDENTITY ^ np.uint8(128)
# With the places of their zero points. Sums, products and averages of windows are missing: they
# add the zero point before they round, so a tie could move.
_POOLS = {"NhwcMaxPool": (), "QLinearGlobalAveragePool": (2, 4)}


def is_signed(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.INT8


def unsigned(reader: ir.Node, value: ir.Value) -> ir.Value:
    """Codes or a zero point as uint8, in front of `reader`."""
    builder = Builder(reader, reader.name or reader.op_type)
    if (array := constant(value)) is not None:
        return builder.constant("unsigned", array.view(np.uint8) ^ np.uint8(128))
    flipped = builder.node(
        "unsigned", "Table", [value, builder.constant("flip", _FLIP)], KERNEL_DOMAIN
    )
    flipped.type = ir.TensorType(ir.DataType.UINT8)
    return flipped


def sign_result(node: ir.Node) -> None:
    """`node` is to give uint8 from now on. Its readers get int8 as before."""
    result, name = node.outputs[0], node.name or node.op_type
    table = Builder(node, name).constant("flip", _FLIP.view(np.int8))
    flip = ir.node("Table", [None, table], domain=KERNEL_DOMAIN, name=f"{name}.signed")
    signed = flip.outputs[0]
    signed.name, signed.type, signed.shape = (
        result.name,
        ir.TensorType(ir.DataType.INT8),
        result.shape,
    )
    result.replace_all_uses_with(signed, replace_graph_outputs=True)
    result.name, result.type = f"{name}.codes", ir.TensorType(ir.DataType.UINT8)
    flip.replace_input_with(0, result)
    node.append(flip)


def unsign_pools(graph: ir.Graph) -> None:
    for node in graph:
        if not matches(node, *_POOLS) or not is_signed(first_input(node)):
            continue
        places = _POOLS[node.op_type]
        if all(constant(operand(node, place)) is not None for place in places):
            for place in (0, *places):
                if (value := node.inputs[place]) is not None:
                    node.replace_input_with(place, unsigned(node, value))
            sign_result(node)
