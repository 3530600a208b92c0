"""The values in a graph that no input affects.

Capture computes most of them for real. Those that compiled code computes are traced instead.
"""

from dataclasses import dataclass

from torch import Tensor, fx

from qonnx_torch._export.capture.placeholder import PLACEHOLDER
from qonnx_torch._export.capture.program import Capture, line_of
from qonnx_torch._export.capture.provenance import History
from qonnx_torch._export.capture.rounding import dtype_of, is_comparison, is_rounding


@dataclass(frozen=True)
class Constants:
    values: dict[fx.Node, Tensor]
    histories: dict[fx.Node, History]


def find_constants(capture: Capture) -> Constants:
    values = capture.constants
    histories = {node: capture.histories.get(x.data_ptr(), History()) for node, x in values.items()}
    for node in capture.graph.nodes:
        operands = node.all_input_nodes
        if not operands or not dtype_of(node) or node.target is PLACEHOLDER:
            continue
        if all(operand in values for operand in operands):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
            alike = [n for n in operands if values[n].numel() == values[node].numel()]
            lines = [line for n in alike if (line := histories[n].rounded_at) is not None]
            if is_rounding(node) and not is_comparison(node):
                lines.append(line_of(node))
            histories[node] = History(lines[0] if lines else None)
    return Constants(values, histories)
