"""The places where onnxruntime's default optimizer would change a standard Q's results."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input, is_op, producer
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_core.graph.traits import Trait, origin
from qonnx_core.lowering.placeholders import ActivationPlaceholder, get_placeholder
from qonnx_core.lowering.ties import RARE_TIES, operand_grids, tie_share
from qonnx_core.scheme.term import X


def would_be_miscompiled(quantizer: ir.Node) -> bool:
    placeholder = get_placeholder(quantizer, ActivationPlaceholder)
    assert placeholder is not None
    if placeholder.is_fused or placeholder.is_repeat:
        return False
    # The optimizer moves a Q up across these, or drops them.
    x = origin(first_input(quantizer), Trait.PASSES_QDQ, "Clip")
    if (node := x.producer()) is None:
        return False
    # It merges two Q/DQ pairs in a row.
    if get_placeholder(node, ActivationPlaceholder) is not None:
        return True
    if _rounds_ties_otherwise(node, placeholder):
        return True
    # It rounds a layer's float weights or bias, also where it first joins a MatMul and an Add.
    if is_op(node, "Add"):
        return any(producer(value, *FLOAT_LAYERS) for value in node.inputs)
    # Its integer kernels for these give other codes.
    if is_op(node, "AveragePool"):
        # It adds the zero point before it rounds, which matters where ties are exact.
        has_ties = (
            placeholder.grid.scale.size == 1
            and placeholder.grid.scale == 1
            and placeholder.grid.qmin % 2
        )
        return bool(has_ties or node.attributes.get_int("ceil_mode", 0))
    return is_op(node, *FLOAT_LAYERS, "Softmax", "Resize")


def _rounds_ties_otherwise(node: ir.Node, quantizer: ActivationPlaceholder) -> bool:
    """Whether `node` and the quantizer would fuse into a kernel that moves many tied values."""
    grid, own = quantizer.grid, quantizer.arithmetic
    if not is_op(node, "Add", "Mul", "AveragePool", "GlobalAveragePool") or grid.axis is not None:
        return False
    # The user's own arithmetic before the Q keeps it from fusing.
    if own is not None and own.head is not X:
        return False
    if (tie_share(node.outputs[0], grid) or 0) <= RARE_TIES:
        return False
    # With powers of two as scales, nothing is rounded before the result, so a tie stays one.
    scales = [grid.scale, *(operand.level_scale for operand in operand_grids(node) or ())]
    if (np.frexp(scales)[0] != 0.5).any():
        return True
    # These kernels add the zero point and then round to even, where PyTorch rounds first.
    return grid.qmin % 2 == 1 and not is_op(node, "GlobalAveragePool")
