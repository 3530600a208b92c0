"""Run a file with its quantizers, while each layer's channels get back their means in float."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder
from qonnx_core.placement.plan import PlannedLayer
from qonnx_core.placement.planner import Placement
from qonnx_runtime._quantize.batches import Feeds
from qonnx_runtime._quantize.insertion import insert_after, insert_quantizers
from qonnx_runtime._quantize.reading import FloatGraph
from qonnx_runtime._quantize.simulation import Simulation
from qonnx_runtime._quantize.sites import LayerSite
from qonnx_runtime._stock import open_session, run_by_name


def mean_errors(
    source: FloatGraph, placement: Placement, batches: Iterable[Feeds]
) -> Iterator[dict[PlannedLayer, np.ndarray]]:
    layers = {str(key): layer for key, layer in placement.layers.items() if layer.bias is not None}
    exact, ours = source.model.clone(), source.model.clone()
    results = [ir.convenience.create_value_mapping(model.graph) for model in (exact, ours)]
    insert_quantizers(ours, source, placement)
    for key in layers:
        exact.graph.outputs.append(_expose_mean(results[0][key], key, source.sites[key]))
        ours.graph.outputs.append(_restore_mean(results[1][key], key, source.sites[key]))
    sessions = open_session(exact), open_session(Simulation(ours).model)
    for feeds in batches:
        found = run_by_name(sessions[0], feeds)
        wanted = {f"{key}.wanted": np.nan_to_num(found[f"{key}.mean"]) for key in layers}
        found = run_by_name(sessions[1], feeds | wanted)
        yield {layer: found[f"{key}.lack"].ravel() for key, layer in layers.items()}


def _mean(builder: Builder, result: ir.Value, site: LayerSite) -> ir.Value:
    """Of each channel, shaped to broadcast against the layer's result."""
    channels, rank = len(site.weight), site.weight.ndim
    if rank == 2:
        rows = builder.constant("rows", np.array([-1, channels]))
        result = builder.node("Reshape", "Reshape", [result, rows])
    axes = builder.constant("axes", np.array([0, *range(2, rank)]))
    mean = builder.node("mean", "ReduceMean", [result, axes], keepdims=int(rank > 2))
    mean.type = ir.TensorType(ir.DataType.FLOAT)
    return mean


def _expose_mean(result: ir.Value, key: str, site: LayerSite) -> ir.Value:
    means = []

    def build(builder: Builder) -> ir.Value:
        means.append(_mean(builder, result, site))
        return result

    insert_after(result, key, build)
    return means[0]


def _restore_mean(result: ir.Value, key: str, site: LayerSite) -> ir.Value:
    assert result.graph is not None
    result.graph.inputs.append(wanted := ir.val(f"{key}.wanted", ir.DataType.FLOAT))

    def build(builder: Builder) -> ir.Value:
        lack = builder.node("lack", "Sub", [wanted, _mean(builder, result, site)])
        lack.type = wanted.type
        return builder.node("restored", "Add", [result, lack])

    restored = insert_after(result, key, build).producer()
    assert restored is not None
    assert restored.inputs[1] is not None
    return restored.inputs[1]
