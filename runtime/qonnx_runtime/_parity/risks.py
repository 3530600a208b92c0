"""Faults that show in a graph without running it."""

import onnx_ir as ir

from qonnx_runtime._graph import is_op, operand, scalar
from qonnx_runtime._layers import INTEGER_LAYERS, find_layers
from qonnx_runtime._parity.report import Cause, Verdict
from qonnx_runtime._tables import listed


def saturation_warnings(graph: ir.Graph) -> tuple[str, ...]:
    names = [
        layer.name
        for layer in find_layers(graph)
        if layer.node.op_type in INTEGER_LAYERS
        or (layer.source is not None and (layer.target or "Conv" not in layer.node.op_type))
        if layer.could_saturate()
    ]
    if not names:
        return ()
    return (
        f"{listed(names)} can saturate on x86 without VNNI, and give wrong results there. Store "
        "the weights as uint8, or give them or the inputs 7 bits.",
    )


def training_findings(graph: ir.Graph) -> list[tuple[Verdict, str]]:
    return [
        (Verdict.FAIL, f"{Cause.TRAINING}: the file's {node.name} trains. Export it in eval mode.")
        for node in graph
        if (is_op(node, "BatchNormalization") and node.attributes.get_int("training_mode"))
        or (is_op(node, "Dropout") and scalar(operand(node, 2)) and scalar(operand(node, 1)) != 0)
    ][:1]
