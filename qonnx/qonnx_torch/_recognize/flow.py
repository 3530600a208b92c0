"""Follow values through a graph: where their last bits matter, and what bounds them."""

import numpy as np
import torch
from torch import fx

from qonnx_torch._capture.quantizers import MARK
from qonnx_torch._capture.rounding import is_rounding, operator_of
from qonnx_torch._recognize.formulas import Formulas
from qonnx_torch._recognize.intervals import bounds
from qonnx_torch._recognize.stairs import EVERYTHING
from qonnx_torch._recognize.straight_through import noise

aten = torch.ops.aten

CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.conv_transpose1d,
    aten.conv_transpose2d, aten.conv_transpose3d)  # fmt: skip
PRODUCTS = (aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.einsum, aten.tensordot)
LAYERS = (*CONVOLUTIONS, aten.linear, *PRODUCTS)
VIEWS = (aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.permute, aten.transpose,
    aten.t, aten.squeeze, aten.unsqueeze, aten.slice, aten.select, aten.expand,
    aten.clone)  # fmt: skip
# Each value that these give is one of their first operand's.
_MOVES = (*VIEWS, aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.amax, aten.amin)
_RANGES = {
    **dict.fromkeys((aten.tanh, aten.sin, aten.cos, aten.erf), (-1.0, 1.0)),
    **dict.fromkeys((aten.sigmoid, aten.softmax, aten._softmax), (0.0, 1.0)),
}


def beside_rounding(graph: fx.Graph, after: bool) -> set[fx.Node]:
    """The nodes after, or before, a rounding step, with no layer between to blur the last bits."""
    found: set[fx.Node] = set()
    for node in graph.nodes if after else reversed(graph.nodes):
        passes_on = node in found and operator_of(node) not in LAYERS
        if passes_on or node.target is MARK or is_rounding(node):
            found.update(node.users if after else node.all_input_nodes)
    return found


def range_of(node: fx.Node, formulas: Formulas) -> tuple[float, float]:
    """Bounds on the values of `node`, whatever the model's inputs."""
    while operator_of(node) in _MOVES:
        node = node.all_input_nodes[0]
    if operator_of(node) in _RANGES:
        return _RANGES[operator_of(node)]
    formula = formulas.uncut(node)
    if formula.source is None or formula.source is node:
        return EVERYTHING
    ends = np.array(range_of(formula.source, formulas), np.float32)
    low, high = bounds(formula.term, ends[:1], ends[1:], np.arange(formula.term.channels))
    if formula.term.op == "Ideally":
        below, above = noise(formula.term, low, high)
        low, high = low - below, high + above
    elif formula.term.has("Ideally"):
        return EVERYTHING
    if not (low <= high).all():
        return EVERYTHING
    return max(float(low.min()), EVERYTHING[0]), min(float(high.max()), EVERYTHING[1])
