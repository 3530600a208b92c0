"""Follow values through a graph: where their last bits matter, and what bounds them."""

import numpy as np
import torch
from torch import fx

from qonnx_core.graph.traits import Trait, function_has_trait
from qonnx_torch._export.capture.placeholder import PLACEHOLDER
from qonnx_torch._export.capture.rounding import is_rounding, operator_of
from qonnx_torch._export.recognize.symbolic.formulas import Formulas
from qonnx_torch._export.recognize.symbolic.intervals import EVERYTHING, bounds
from qonnx_torch._export.recognize.symbolic.straight_through import noise
from qonnx_torch._support.torch_internals import operator_name

aten = torch.ops.aten

CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.conv_transpose1d,
    aten.conv_transpose2d, aten.conv_transpose3d)  # fmt: skip
PRODUCTS = (aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.einsum, aten.tensordot)
LAYERS = (*CONVOLUTIONS, aten.linear, *PRODUCTS)
_RANGES = {
    **dict.fromkeys((aten.tanh, aten.sin, aten.cos, aten.erf), (-1.0, 1.0)),
    **dict.fromkeys((aten.sigmoid, aten.softmax, aten._softmax), (0.0, 1.0)),
}


def has_trait(node: fx.Node, trait: Trait) -> bool:
    return function_has_trait(operator_name(operator_of(node)), trait)


def beside_rounding(graph: fx.Graph, after: bool) -> set[fx.Node]:
    """The nodes after, or before, a rounding step, with no layer between to blur the last bits."""
    found: set[fx.Node] = set()
    for node in graph.nodes if after else reversed(graph.nodes):
        passes_on = node in found and operator_of(node) not in LAYERS
        if passes_on or node.target is PLACEHOLDER or is_rounding(node):
            found.update(node.users if after else node.all_input_nodes)
    return found


def range_of(node: fx.Node, formulas: Formulas) -> tuple[float, float]:
    """Bounds on the values of `node`, whatever the model's inputs."""
    while has_trait(node, Trait.SELECTS):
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
