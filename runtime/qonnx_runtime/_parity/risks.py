"""Faults that show in a graph without running it."""

import onnx_ir as ir

from qonnx_core.graph.edits import is_op, operand, scalar
from qonnx_core.parity.report import Cause, Verdict


def training_findings(graph: ir.Graph) -> list[tuple[Verdict, str]]:
    return [
        (Verdict.FAIL, f"{Cause.TRAINING}: the file's {node.name} trains. Export it in eval mode.")
        for node in graph
        if (is_op(node, "BatchNormalization") and node.attributes.get_int("training_mode"))
        or (is_op(node, "Dropout") and scalar(operand(node, 2)) and scalar(operand(node, 1)) != 0)
    ][:1]
