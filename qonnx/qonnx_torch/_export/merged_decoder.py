"""Recut an encoder-decoder's two files as Optimum and transformers.js expect them.

There the encoder ends at its hidden states. The decoder has one branch for the first step, which
also computes cross-attention's keys and values, and one for all later steps.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from qonnx_core.errors import QonnxError
from qonnx_core.formats import manifest
from qonnx_core.graph.edits import Builder, first_input, is_op, producer
from qonnx_torch._export.capture.decoder import HIDDEN_STATES
from qonnx_torch._export.capture.kv_cache import CROSS, PAST, PRESENT

SOURCE_STATES, IS_LATER = "encoder_hidden_states", "use_cache_branch"
Values = Mapping[str, ir.Value]


def plain_encoder(encoder: ir.Model) -> ir.Model:
    model = _with_outputs(encoder, [HIDDEN_STATES])
    # It lists quantizers that have moved to the decoder.
    del model.metadata_props[manifest.KEY]
    return model


def merged_decoder(encoder: ir.Model, decoder: ir.Model) -> ir.Model:
    projections, first, later = _projections(encoder), decoder.clone(), decoder.clone()
    own = {str(x.name): _like(x, str(x.name)) for x in decoder.graph.inputs}
    # The libraries feed a cache by the order of its inputs: self-attention first in each layer.
    pasts = sorted((name for name in own if name.startswith(PAST)), key=_place_in_cache)
    inputs = {name: x for name, x in own.items() if name not in pasts}
    inputs[SOURCE_STATES] = _like(projections.graph.inputs[0], SOURCE_STATES)
    inputs |= {name: own[name] for name in pasts}
    for name in filter(lambda name: CROSS in name, pasts):
        # At the first step it has no tokens.
        shape = list(own[name].shape or ())
        own[name].shape = ir.Shape([*shape[:2], "past_encoder_sequence", *shape[3:]])
    is_later = ir.val(IS_LATER, ir.DataType.BOOL, [1])
    graph = ir.Graph([*inputs.values(), is_later], [], nodes=[], name=decoder.graph.name)
    graph.opset_imports.update({**encoder.opset_imports, **decoder.opset_imports})

    at_first, afterwards = (ir.Graph([], [], nodes=[], name=name) for name in ("first", "later"))
    cross = _moved(projections, at_first, {HIDDEN_STATES: inputs[SOURCE_STATES]}, graph, "encoder.")
    as_past = {PAST + name.removeprefix(PRESENT): y for name, y in cross.items()}
    results = _moved(first, at_first, inputs | as_past, graph) | cross
    later_results = _moved(later, afterwards, inputs, graph)
    for name in cross:
        # Both libraries keep those of the first step, so none is copied.
        sizes = [n if isinstance(n, int) else 0 for n in cross[name].shape or ()]
        empty = ir.tensor(np.zeros([0, *sizes[1:]], np.float32))
        afterwards.append(node := ir.node("Constant", [], {"value": empty}))
        later_results[name] = node.outputs[0]
    names = sorted(results, key=_place_in_cache)
    outputs = [_like(results[name], name) for name in names]
    for branch, values in ((at_first, results), (afterwards, later_results)):
        for name in names:
            values[name].name, values[name].shape = f"{branch.name}.{name}", None
            values[name].type = results[name].type
            branch.outputs.append(values[name])
    branches = {"then_branch": afterwards, "else_branch": at_first}
    graph.append(ir.node("If", [is_later], branches, outputs=outputs, name=IS_LATER))
    graph.outputs.extend(outputs)

    functions = {**projections.functions, **first.functions}.values()
    model = ir.Model(graph, ir_version=decoder.ir_version, functions=list(functions))
    model.producer_name, model.producer_version = decoder.producer_name, decoder.producer_version
    model.metadata_props.update(
        {k: v for k, v in decoder.metadata_props.items() if k != manifest.KEY}
    )
    return common.NameFixPass()(model).model


def _place_in_cache(name: str) -> tuple[int, bool]:
    is_cache = name.startswith((PAST, PRESENT))
    return (int(name.split(".")[1]), CROSS in name) if is_cache else (-1, False)


def _like(value: ir.Value, name: str) -> ir.Value:
    return ir.val(name, type=value.type, shape=value.shape)


def _with_outputs(model: ir.Model, names: list[str]) -> ir.Model:
    graph = (model := model.clone()).graph
    for value in [y for y in graph.outputs if y.name not in names]:
        graph.outputs.remove(value)
    return common.RemoveUnusedNodesPass()(model).model


def _projections(encoder: ir.Model) -> ir.Model:
    """From the hidden states to the keys and values."""
    graph = (model := encoder.clone()).graph
    (states,) = (y for y in graph.outputs if y.name == HIDDEN_STATES)
    given = _like(states, HIDDEN_STATES)
    old, new = states, given
    if (levels := producer(states, "DequantizeLinear")) is not None:
        # They lie on a grid, and the layers that read them need the codes.
        old = first_input(levels)
        new = Builder(graph[0], HIDDEN_STATES).op("QuantizeLinear", given, *levels.inputs[1:])
    for reader, place in list(old.uses()):
        reader.replace_input_with(place, new)
    for node in (node for node in graph if is_op(node, "Shape")):
        # The batch and the length are those of the states too.
        span, shape = (
            slice(*map(node.attributes.get_int, ("start", "end"))),
            first_input(node).shape,
        )
        if shape and given.shape and span.stop and shape[span] == given.shape[span]:
            node.replace_input_with(0, given)
    graph.inputs.insert(0, given)
    model = _with_outputs(model, [str(y.name) for y in graph.outputs if y is not states])
    if any(x.uses() for x in model.graph.inputs[1:]):
        raise QonnxError(
            "Cross-attention's keys depend on more than the encoder's hidden states, so no folder "
            "can serve this model. Use export_quantized with use_cache=True."
        )
    return model


def _moved(
    model: ir.Model, branch: ir.Graph, inputs: Values, outer: ir.Graph, prefix: str = ""
) -> dict[str, ir.Value]:
    """Move its nodes into `branch`, and return its outputs. `outer` holds each weight once."""
    graph, nodes = model.graph, list(model.graph)
    results = {str(y.name): y for y in graph.outputs}
    graph.outputs.clear()
    for x in (x for x in graph.inputs if x.uses()):
        x.replace_all_uses_with(inputs[str(x.name)])
    for value in graph.initializers.values():
        if (name := f"{prefix}{value.name}") not in outer.initializers:
            shared = _like(value, name)
            shared.const_value = value.const_value
            outer.register_initializer(shared)
        value.replace_all_uses_with(outer.initializers[name])
    graph.remove(nodes)
    for value in (y for node in nodes for y in node.outputs):
        value.name = f"{branch.name}.{prefix}{value.name}"
    branch.extend(nodes)
    return results
