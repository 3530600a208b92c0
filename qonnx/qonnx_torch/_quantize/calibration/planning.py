"""Watch the model run, and write each module's recipe, with its tensors still uncalibrated."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import nn

from qonnx_core.errors import QonnxError
from qonnx_core.placement.graph import ANY_VALUE
from qonnx_core.placement.options import Options
from qonnx_core.placement.plan import PlannedActivation, PlannedLayer, Quantizer
from qonnx_core.placement.planner import Placement
from qonnx_torch._layers.pact import PACT
from qonnx_torch._quantize.calibration.batches import Batches
from qonnx_torch._quantize.calibration.dataflow import Dataflow
from qonnx_torch._quantize.calibration.stored_plan import (
    StoredPlan,
    activation_numbers,
    layer_numbers,
)
from qonnx_torch._quantize.calibration.without_data import as_unobserved, call_each_layer
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._support.copying import describe_module


def place_quantizers(
    model: nn.Module, batches: Batches, options: Options, learn_ranges: bool | None
) -> tuple[Placement, StoredPlan]:
    for path, module in model.named_modules():
        if isinstance(module, PACT):
            description = describe_module(path, module)
            options.target.require_activation(description, module.bits, module.signed)
    batches.run(model, batches.first, dataflow := Dataflow(model))
    if batches.forward is call_each_layer:
        as_unobserved(dataflow.nodes)
    placement = Placement(dataflow.nodes, options)
    if not placement.layers:
        raise QonnxError(
            f"{type(model).__name__} called no Conv or Linear layer on the first batch that the "
            "rules allow, so there is nothing to quantize. Check them, the batches and `forward`."
        )
    own = {id(module) for module in model.modules()}
    for site in (site for site in dataflow.sites if id(site.module) in own):
        _recipe(site.module)["sites"][site.key] = {}
    for module in dataflow.weight_writers:
        _recipe(module)["writes_weights"] = True
    with torch.inference_mode(False):
        (writer := _RecipeWriter(placement, learn_ranges)).write(dataflow)
    return placement, StoredPlan(model, placement.plan, writer.places)


def _recipe(module: nn.Module) -> state.Recipe:
    return vars(module)[state.RECIPE]


class _RecipeWriter:
    def __init__(self, placement: Placement, learn_ranges: bool | None) -> None:
        self._placement, self._learn_ranges = placement, learn_ranges
        self.places: dict[Quantizer, tuple[nn.Module, str]] = {}
        self._addresses: dict[PlannedActivation | PlannedLayer, list[str]] = {}
        self._entries: dict[PlannedActivation, state.ActivationEntry] = {}
        self._groups = {
            member: index
            for index, group in enumerate(placement.plan.channel_groups)
            for member in (*group.activations, *group.readers)
        }

    def write(self, dataflow: Dataflow) -> None:
        """Entries are named by function, and numbered in the order of the calls."""
        placement, counts, layers = self._placement, Counter[tuple[int, str]](), []
        for node, (site, device) in dataflow.places.items():
            if node.key not in placement.layers and node.key not in placement.outputs:
                continue
            if steps := _recipe(site.module)["sites"][site.key]:
                continue
            number = counts[id(site.module), site.operator]
            counts[id(site.module), site.operator] += 1
            name = f"{site.operator}_{number}" if number else site.operator
            if activation := placement.inputs.get(node.key):
                steps["input"] = f"{name}_input"
                self._add_activation(site.module, node.scope, steps["input"], activation, device)
            if activation := placement.outputs.get(node.key):
                steps["output"] = name
                self._add_activation(site.module, node.scope, name, activation, device)
            if layer := placement.layers.get(node.key):
                steps["layer"], self._addresses[layer] = name, [node.scope, name]
                layers.append((site.module, name, layer, device))
        for each in layers:
            self._add_layer(*each)
        for activation, entry in self._entries.items():
            for role in state.LINKS:
                if (other := getattr(activation, role)) in self._addresses:
                    entry[role] = self._addresses[other]

    def _add_activation(
        self, module: nn.Module, path: str, name: str, activation: PlannedActivation, device: Any
    ) -> None:
        learns = activation.bits < 8 if self._learn_ranges is None else self._learn_ranges
        _recipe(module)["activations"][name] = entry = state.ActivationEntry(
            bits=activation.bits,
            is_learned=learns and not activation.is_pinned,
            is_frozen=False,
            is_pinned=activation.is_pinned,
            positive_only=activation.positive_only,
            is_symmetric=activation.is_symmetric,
        )
        self._addresses[activation], self._entries[activation] = [path, name], entry
        self.places[activation] = module, name
        if activation.live_range != ANY_VALUE:
            # JSON has no infinity.
            entry["live_range"] = np.nan_to_num(np.array(activation.live_range, "f")).tolist()
        if activation in self._groups:
            entry["channel_group"] = number = self._groups[activation]
            group = self._placement.plan.channel_groups[number]
            entry["place_in_group"] = group.activations.index(activation)
        _add_tensors(module, name, device, activation_numbers(activation))

    def _add_layer(self, module: nn.Module, name: str, layer: PlannedLayer, device: Any) -> None:
        _recipe(module)["layers"][name] = entry = state.LayerEntry(
            weight_bits=layer.weight_bits,
            dynamic_top=layer.dynamic_code,
            sources=[s if isinstance(s, int) else self._addresses[s] for s in layer.sources],
            results=[self._addresses[result] for result in layer.results],
            group_size=layer.group_size,
            rounding=layer.rounding,
            is_blockwise=layer.is_blockwise,
            needs_zero=layer.needs_zero,
        )
        self.places[layer] = module, name
        if layer in self._groups:
            entry["channel_group"] = self._groups[layer]
        if layer.tied_to is not None:
            entry["tied_to"] = self._addresses[layer.tied_to]
        _add_tensors(module, name, device, layer_numbers(layer))


def _add_tensors(module: nn.Module, name: str, device: Any, roles: dict[str, Any]) -> None:
    for role, numbers in roles.items():
        if numbers is not None:
            tensor = torch.tensor(numbers, dtype=torch.float32, device=device)
            state.add_tensor(module, name, role, tensor)
