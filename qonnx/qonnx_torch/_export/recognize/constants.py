"""The values in a graph that no input affects.

Capture computes most of them for real. Those that compiled code computes are traced instead.
"""

from dataclasses import dataclass

from torch import Tensor, fx

from qonnx_torch._export.capture.placeholder import PLACEHOLDER
from qonnx_torch._export.capture.program import Capture, line_of
from qonnx_torch._export.capture.rounding import dtype_of, is_comparison, is_rounding


@dataclass(frozen=True)
class Constants:
    values: dict[fx.Node, Tensor]
    # For each that was rounded on its way, the user's line that did it.
    rounded_at: dict[fx.Node, str]


def find_constants(capture: Capture) -> Constants:
    values, lines = capture.constants, capture.rounded_constants
    rounded_at = {node: lines[v.data_ptr()] for node, v in values.items() if v.data_ptr() in lines}
    for node in capture.graph.nodes:
        operands = node.all_input_nodes
        if not operands or not dtype_of(node) or node.target is PLACEHOLDER:
            continue
        if all(operand in values for operand in operands):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
            alike = [n for n in operands if values[n].numel() == values[node].numel()]
            if earlier := [rounded_at[n] for n in alike if n in rounded_at]:
                rounded_at[node] = earlier[0]
            elif is_rounding(node) and not is_comparison(node):
                rounded_at[node] = line_of(node)
    return Constants(values, rounded_at)
