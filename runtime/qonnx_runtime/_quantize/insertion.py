"""Put a plan's quantizers into a copy of the float graph, as placeholder ops."""

import dataclasses
from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import OUTER, Builder, constant, operand
from qonnx_core.graph.traits import MICROSOFT
from qonnx_core.lowering.placeholders import (
    DOMAIN,
    ActivationPlaceholder,
    BlockInput,
    Dynamic,
    Placeholder,
    set_placeholder,
)
from qonnx_core.placement.grids import activation_grid, rounded
from qonnx_core.placement.plan import PlannedActivation, PlannedLayer
from qonnx_core.placement.planner import Placement
from qonnx_core.placement.rules import Rule
from qonnx_core.scheme.blocks import rounded_in_blocks
from qonnx_core.scheme.quantizers import WeightQuantizer
from qonnx_runtime._quantize.reading import FloatGraph
from qonnx_runtime._quantize.recurrences import write_integer_lstm
from qonnx_runtime._quantize.sites import LayerSite, sites_at


def insert_quantizers(model: ir.Model, source: FloatGraph, placement: Placement) -> None:
    """`model` is a copy of the float one, or of a run of its nodes."""
    graph = model.graph
    model.opset_imports[DOMAIN] = 1
    nodes = {node.name: node for node in graph.all_nodes()}
    for body in graph.subgraphs():
        body.meta[OUTER] = graph
    results = {value.name: value for node in graph for value in node.outputs}
    for key, activation in placement.outputs.items():
        if (value := results.get(str(key))) is not None:
            _quantize_result(value, activation)
    for key, layer in placement.layers.items():
        site, own = source.sites[str(key)], placement.inputs.get(key)
        if (node := nodes.get(site.node.name)) is None:
            continue
        if _is_integer_lstm(key, site, placement):
            if not node.domain:
                write_integer_lstm(node, 255 * placement.options.target.needs_reduced_range())
                model.opset_imports[MICROSOFT] = 1
            continue
        _quantize_operands(node, site, layer, own)
        if site.bias is not None and layer.bias is not None and layer.bias.any():
            _add_to_bias(nodes[site.bias[0].name], site.bias[1], layer.bias)


def _is_integer_lstm(key: Hashable, site: LayerSite, placement: Placement) -> bool:
    options = placement.options
    is_free = options.rules.get(str(site.node.name), Rule()).mode != "weight_only"
    is_lstm = site.operator == "LSTM" and placement.layers[key].weight_bits == 8
    return (
        is_lstm
        and is_free
        and options.target.rounds_as_it_runs
        and len([*sites_at(site.node)]) == 2
    )


def smoothed_weight(site: LayerSite, layer: PlannedLayer) -> np.ndarray:
    """With its output channels first."""
    return site.weight if layer.smoothing is None else site.divided(site.weight, layer.smoothing)


def rounded_input(layer: PlannedLayer, own: PlannedActivation | None, x: np.ndarray) -> np.ndarray:
    """`x` is smoothed already. `own` is the quantizer that the layer has to itself, if any."""
    if layer.is_blockwise:
        return rounded_in_blocks(x, layer.group_size)
    if layer.dynamic_code:
        return rounded(activation_grid(np.array([x.min(), x.max()]), layer.dynamic_code), x)
    return x if own is None else rounded(own.grid(own.bounds, own.max_code), x)


def insert_after(value: ir.Value, name: str, build: Callable[[Builder], ir.Value]) -> ir.Value:
    """Let all that read `value` read what `build` makes of it."""
    maker, readers = value.producer(), list(value.uses())
    assert maker is not None
    assert maker.graph is not None
    maker.append(end := ir.node("Identity", [None]))
    result = build(Builder(end, name))
    maker.graph.remove(end, safe=True)
    result.type, result.shape = value.type, value.shape
    for node, index in readers:
        node.replace_input_with(index, result)
    if value in (outputs := maker.graph.outputs):
        outputs[outputs.index(value)] = result
    return result


def _quantize_result(value: ir.Value, activation: PlannedActivation) -> None:
    name, factors = str(value.name), activation.factors

    def build(builder: Builder) -> ir.Value:
        x = _scaled(builder, value, factors)
        x = _placeholder(builder, x, _activation(f"{name}.quantizer", activation))
        return _scaled(builder, x, None if factors is None else 1 / factors)

    # The result's name passes to the quantized tensor, which may be an output.
    value.name = f"{name}.float"
    insert_after(value, name, build).name = name


def _quantize_operands(
    node: ir.Node, site: LayerSite, layer: PlannedLayer, own: PlannedActivation | None
) -> None:
    builder, name = Builder(node, str(node.name)), str(node.name)
    if site.place == 1:
        factors = None if layer.smoothing is None else site.along_channels(layer.smoothing)
        x = _scaled(builder, node.inputs[0], factors)  # type: ignore[arg-type]
        is_outer = node.graph is not None and OUTER not in node.graph.meta
        if layer.is_blockwise:
            sizes = site.weight.shape[1], layer.group_size
            x = _placeholder(builder, x, BlockInput(f"{name}.input", *sizes, is_outer))
        elif layer.dynamic_code:
            dynamic = Dynamic(
                f"{name}.input", layer.dynamic_code, layer.dynamic_code == 255, is_outer
            )
            x = _placeholder(builder, x, dynamic)
        elif own is not None:
            x = _placeholder(builder, x, _activation(f"{name}.input", own))
        node.replace_input_with(0, x)
    quantizer = weight_quantizer(f"{name}.weight{f'_{site.place}' * (site.place > 1)}", site, layer)
    weight = node.inputs[site.place]
    assert weight is not None
    node.replace_input_with(site.place, _placeholder(builder, weight, quantizer))


def _activation(name: str, activation: PlannedActivation) -> ActivationPlaceholder:
    return ActivationPlaceholder(name, activation.grid(activation.bounds, activation.max_code))


def weight_quantizer(name: str, site: LayerSite, layer: PlannedLayer) -> WeightQuantizer:
    shape, layer = site.weight.shape, layer.tied_to or layer
    if layer.fitted is not None:
        rows, grid = layer.fitted.values, layer.fitted.grid
    else:
        rows = smoothed_weight(site, layer).reshape(shape[0], -1)
        grid = layer.grid(rows, layer.saturating_code)
    codes = np.ascontiguousarray(np.moveaxis(grid.codes(rows).reshape(shape), 0, site.axis))
    if not grid.block:
        grid = dataclasses.replace(grid, axis=site.axis)
    else:
        scale = np.ascontiguousarray(np.moveaxis(grid.scale, 0, site.axis))
        grid = dataclasses.replace(
            grid.of_scale(scale, grid.qmin, grid.qmax, 1 - site.axis),
            block=grid.block,
            code_offset=np.full_like(scale, -grid.qmin),
        )
    return WeightQuantizer(name, None, grid, codes, grid.levels(codes))


def _add_to_bias(node: ir.Node, place: int, extra: np.ndarray) -> None:
    own = constant(operand(node, place))
    total = (extra if own is None else own + extra).astype(np.float32)
    node.resize_inputs(max(len(node.inputs), place + 1))
    node.replace_input_with(place, Builder(node, str(node.name)).constant("corrected_bias", total))


def _scaled(builder: Builder, x: ir.Value, factors: np.ndarray | None) -> ir.Value:
    if factors is None or (factors == 1).all():
        return x
    result = builder.node("Mul", "Mul", [x, builder.constant("factors", factors)])
    result.type, result.shape = x.type, x.shape
    return result


def _placeholder(builder: Builder, x: ir.Value, placeholder: Placeholder) -> ir.Value:
    result = builder.node("quantized", "", [x])
    result.name, result.type, result.shape = f"{placeholder.name}.output", x.type, x.shape
    set_placeholder(result.producer(), placeholder)  # type: ignore[arg-type]
    return result
