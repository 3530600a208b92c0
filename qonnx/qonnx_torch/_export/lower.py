"""From a graph with marks to standard ONNX with a manifest."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common

from qonnx_runtime import _manifest
from qonnx_runtime._files.loading import inline_functions
from qonnx_runtime._graph import first_input
from qonnx_torch._capture.quantizers import RoundingStep, WeightQuantizer
from qonnx_torch._export import marks
from qonnx_torch._export.naming import name_interface, strip_notes
from qonnx_torch._export.passes.absorb_clamps import absorb_clamps
from qonnx_torch._export.passes.attach_functions import attach_functions
from qonnx_torch._export.passes.choose_zero_points import choose_zero_points
from qonnx_torch._export.passes.drop_idle_quantizers import drop_idle_quantizers
from qonnx_torch._export.passes.fuse_operators import fuse_operators
from qonnx_torch._export.passes.lower_activations import lower_activations, tensor_name
from qonnx_torch._export.passes.lower_dynamic import lower_dynamic
from qonnx_torch._export.passes.lower_integer_products import lower_integer_products
from qonnx_torch._export.passes.lower_layers import lower_layers
from qonnx_torch._export.passes.lower_recurrences import lower_recurrences
from qonnx_torch._export.passes.lower_weights import lower_weights
from qonnx_torch._export.passes.repeat_quantizers import repeat_quantizers
from qonnx_torch._export.passes.set_opset import set_opset
from qonnx_torch._export.passes.simplify_pooling import simplify_pooling
from qonnx_torch._export.settings import Settings
from qonnx_torch._export.weight_store import WeightStore


@dataclass
class Lowered:
    model: ir.Model
    manifest: _manifest.Manifest
    activations: list[marks.Activation]
    weights: list[WeightQuantizer]
    calls: list[marks.FunctionCall]
    # Weights stored as uint8, since int8 could saturate.
    unsigned: list[str]
    dynamic_quantizers: int


def lower(
    model: ir.Model, inputs: Sequence[str], outputs: Sequence[str], settings: Settings
) -> Lowered:
    graph, exact, target = model.graph, settings.exact, settings.target
    store = WeightStore(target, settings.pack_weights)
    lower_recurrences(graph)
    dynamic = lower_dynamic(graph)
    simplify_pooling(graph)
    drop_idle_quantizers(graph)
    absorb_clamps(graph)
    choose_zero_points(graph, exact)
    weights = [mark for _, mark in marks.marks(graph, WeightQuantizer)]
    calls = [mark for _, mark in marks.marks(graph, marks.FunctionCall)]
    if not exact:
        repeat_quantizers(graph)
        lower_layers(graph, store)
        fuse_operators(graph, after_layers=target.plain_pairs)
    lower_integer_products(graph, store)
    lower_weights(graph, store)
    activations = lower_activations(graph, exact, target)
    steps = dynamic + _unmark_rounding_steps(graph)
    set_opset(model, settings.opset)
    attach_functions(model)

    del model.opset_imports[marks.DOMAIN]
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    name_interface(graph, inputs, outputs)
    common.NameFixPass()(model)
    tensors = [tensor_name(codes) for _, codes in activations]
    if settings.inline_functions or target.plain_pairs:
        inline_functions(model)
        common.RemoveUnusedOpsetsPass()(model)
    strip_notes(model)
    model.producer_name = "qonnx-toolchain"
    model.producer_version = importlib.metadata.version(model.producer_name)

    manifest = _manifest.Manifest(weights=store.entries, exact=exact, target=target.name)
    for (mark, _), tensor in zip(activations, tensors, strict=True):
        manifest.activations.append(_manifest.Activation(mark.name, tensor, mark.grid, mark.shift))
    for name, value in steps:
        manifest.activations.append(_manifest.Activation(name, str(value.name), None))
    manifest.write(model)
    return Lowered(
        model,
        manifest,
        [mark for mark, _ in activations],
        weights,
        calls,
        store.slowed,
        len(dynamic),
    )


def _unmark_rounding_steps(graph: ir.Graph) -> list[tuple[str, ir.Value]]:
    steps = []
    for node, step in marks.marks(graph, RoundingStep):
        steps.append((step.name, first_input(node)))
        node.outputs[0].replace_all_uses_with(first_input(node), replace_graph_outputs=True)
        graph.remove(node, safe=True)
    return steps
