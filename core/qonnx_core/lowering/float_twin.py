"""The float model behind a graph with `quantize`'s placeholders, to time the file against."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from qonnx_core.graph.edits import Builder, constant, first_input, producer, replace
from qonnx_core.graph.layers import match_layer
from qonnx_core.lowering.placeholders import (
    DOMAIN,
    ActivationPlaceholder,
    BlockInput,
    Dynamic,
    FunctionCall,
    get_placeholder,
)
from qonnx_core.scheme.quantizers import WeightQuantizer


def float_twin(model: ir.Model) -> ir.Model | None:
    """None if it has other quantizers too. The weights keep their rounded values."""
    twin = model.clone()
    for node in list(twin.graph.all_nodes()):
        if node.domain != DOMAIN:
            continue
        if weight := get_placeholder(node, WeightQuantizer):
            floats = Builder(node, weight.name).constant(
                "floats", weight.values.astype(np.float32, copy=False)
            )
            replace(node.outputs[0], floats)
        elif call := get_placeholder(node, FunctionCall):
            node.domain, node.op_type = "", call.function
            if call.function == "HardSigmoid":
                node.attributes["alpha"] = ir.AttrFloat32("alpha", 1 / 6)
        elif any(
            get_placeholder(node, kind) for kind in (ActivationPlaceholder, BlockInput, Dynamic)
        ):
            _skip_quantizer(node)
        else:
            return None
    for node in list(twin.graph):
        _undo_smoothing(node)
    del twin.opset_imports[DOMAIN]
    common.RemoveUnusedNodesPass()(twin)
    common.NameFixPass()(twin)
    return twin


def _factors(value: ir.Value) -> np.ndarray | None:
    node = producer(value, "Mul")
    return None if node is None else constant(node.inputs[1])


def _skip_quantizer(node: ir.Node) -> None:
    """And the factors on both sides of it, which cancel."""
    x, result = first_input(node), node.outputs[0]
    for user in result.consumers():
        before, after = _factors(x), _factors(user.outputs[0])
        if before is None or after is None or before.shape != after.shape:
            continue
        if np.allclose(before * after, 1):
            x, result = first_input(x.producer()), user.outputs[0]  # type: ignore[arg-type]
    replace(result, Builder(node, str(node.name)).node("Identity", "Identity", [x]))


def _undo_smoothing(node: ir.Node) -> None:
    """Move the factors of a layer's input back into its weight."""
    if (layer := match_layer(node)) is None:
        return
    x, stored = (
        first_input(node),
        first_input(layer.transpose) if layer.transpose else node.inputs[1],
    )
    while (copy := producer(x, "Identity")) is not None:
        x = first_input(copy)
    if (factors := _factors(x)) is None or (weight := constant(stored)) is None:
        return
    rows, groups = np.moveaxis(weight, layer.channel_axis, 0), node.attributes.get_int("group", 1)
    if factors.shape != (groups * rows.shape[1], *[1] * (rows.ndim - 2)):
        return
    scaled = rows.reshape(groups, -1, *rows.shape[1:]) * factors.reshape(
        groups, 1, -1, *factors.shape[1:]
    )
    scaled = np.moveaxis(scaled.reshape(rows.shape), 0, layer.channel_axis)
    own = Builder(node, str(node.name)).constant("weight", scaled.T if layer.transpose else scaled)
    node.replace_input_with(0, first_input(x.producer()))  # type: ignore[arg-type]
    node.replace_input_with(1, own)
