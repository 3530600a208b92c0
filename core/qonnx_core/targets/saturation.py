"""Find the layers of a file whose sums can overflow 16 bits on some CPUs."""

import onnx_ir as ir

from qonnx_core.graph.layers import INTEGER_LAYERS, Layer, find_layers
from qonnx_core.scheme.saturation import Hazard
from qonnx_core.text import listed

_WARNINGS = {
    Hazard.X86: (
        "can saturate on x86 without VNNI, and give wrong results there. Store the weights as "
        "uint8, or give them or the inputs 7 bits."
    ),
    Hazard.ARM_DENSE: (
        "can overflow on Arm without dot products, such as a Cortex-A53, and give wrong results "
        "there. Store the weights as uint8, or keep them within -127 to 127."
    ),
    Hazard.ARM_DEPTHWISE: (
        "can overflow on every Arm CPU, and give wrong results there. Store the weights as uint8, "
        "or keep them within -127 to 127."
    ),
}


def hazards_of(layer: Layer, among: Hazard) -> Hazard:
    """None for a layer that onnxruntime runs in float."""
    is_fused = layer.source is not None and (layer.target or "Conv" not in layer.node.op_type)
    return layer.hazards(among) if is_fused or layer.node.op_type in INTEGER_LAYERS else Hazard.NONE


def saturation_warnings(graph: ir.Graph, among: Hazard = Hazard.ANY) -> tuple[str, ...]:
    found = [(layer.name, hazards_of(layer, among)) for layer in find_layers(graph)]
    return tuple(
        f"{listed(names)} {warning}"
        for hazard, warning in _WARNINGS.items()
        if (names := [name for name, hazards in found if hazard in hazards])
    )
