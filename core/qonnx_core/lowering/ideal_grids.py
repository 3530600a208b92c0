"""Drop the user's own spelling of a quantizer, where its last bits cannot matter."""

from dataclasses import replace

import onnx_ir as ir

from qonnx_core.graph.edits import first_input, is_op
from qonnx_core.lowering.folded_layer import results_of_layers
from qonnx_core.lowering.placeholders import ActivationPlaceholder, placeholders, set_placeholder
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.term import LEVEL, X

# A layer's last bits depend on the order of its sums, and so do these operators' after it.
_KEEP_NOISE = ("Relu", "LeakyRelu", "Clip", "MaxPool", "Reshape", "Flatten", "Add", "Mul", "Concat")


def use_ideal_grids(graph: ir.Graph) -> None:
    """For hardware, on which each step around a quantizer would cost a layer of its own."""
    noisy = results_of_layers(graph)
    for node in graph:
        if (is_op(node, *_KEEP_NOISE) or node.domain) and noisy.intersection(node.inputs):
            noisy.update(() if node.op_type == ActivationPlaceholder.__name__ else node.outputs)
    for node, placeholder in placeholders(graph, ActivationPlaceholder):
        if (own := placeholder.arithmetic) is None:
            continue
        if own.grid.max_code == 1 and (entry := _threshold(placeholder)):
            own = replace(own, head=X, entry=entry)
        elif first_input(node) in noisy and own.is_even:
            own = replace(own, head=X, entry=placeholder.grid)
        # Only a straight-through estimator's rounding errors are left in such a tail.
        if own.tail is not None and own.tail.idealized() is LEVEL:
            own = replace(own, tail=LEVEL)
        set_placeholder(node, replace(placeholder, arithmetic=own))


def _threshold(placeholder: ActivationPlaceholder) -> Grid | None:
    """Two codes as `x >= offset`, which is exact also where a sum is zero."""
    own = placeholder.arithmetic
    assert own is not None
    steps = own.step_function
    if steps.first.shape[1] != 2 or (steps.value[:, 0] >= steps.value[:, 1]).any():
        return None
    if (own.grid.level_scale <= 0).any():
        return None
    first = steps.first[:, 1].astype("f").reshape(() if own.axis is None else -1)
    one = 0 * first + 1
    # Any step gives these codes. With a small one, fixed-point hardware finds the threshold best.
    return Grid(one / 64, first, Rounding.FLOOR, -1, 0, one, one, own.axis)
