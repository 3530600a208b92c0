"""onnxruntime's FusedConv and FusedGemm, which are activation(layer + a fourth input)."""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, operand, replace

# With the attributes that each takes from `activation_params`.
_ACTIVATIONS = {
    **dict.fromkeys(("", "Relu", "Tanh", "Sigmoid", "Clip"), ()),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def split_fused_layer(node: ir.Node) -> ir.Node | None:
    """Write it as standard nodes, and return the layer's. None if its activation is unknown."""
    given, builder, result = dict(node.attributes), Builder(node, str(node.name)), node.outputs[0]
    if (activation := node.attributes.get_string("activation", "")) not in _ACTIVATIONS:
        return None
    own = {name: value for name, value in given.items() if not name.startswith("activation")}
    numbers = node.attributes.get_floats("activation_params") or [
        given[name].value for name in ("activation_alpha", "activation_beta") if name in given
    ]
    steps = [builder.node("layer", node.op_type.removeprefix("Fused"), node.inputs[:3], "", **own)]
    if (residual := operand(node, 3)) is not None:
        steps.append(builder.node("Add", "Add", [steps[-1], residual]))
    if activation:
        bounds = [builder.constant("bound", np.float32(n)) for n in numbers if activation == "Clip"]
        settings = dict(zip(_ACTIVATIONS[activation], numbers, strict=False))
        steps.append(builder.node(activation, activation, [steps[-1], *bounds], "", **settings))
    for y in steps:
        y.type, y.shape = result.type, result.shape
    replace(result, steps[-1])
    return steps[0].producer()
