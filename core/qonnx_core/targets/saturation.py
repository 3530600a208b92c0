"""Find the layers of a file whose sums can saturate on some CPUs."""

import onnx_ir as ir

from qonnx_core.graph.layers import INTEGER_LAYERS, find_layers
from qonnx_core.text import listed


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
