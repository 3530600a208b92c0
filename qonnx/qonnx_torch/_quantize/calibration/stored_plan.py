"""A model's recipes and tensors as the core's `Plan`, and the way back for its numbers."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qonnx_core.placement.graph import ANY_VALUE
from qonnx_core.placement.plan import ChannelGroup, Plan, PlannedActivation, PlannedLayer, Quantizer
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.training.weights import FittedRounding


class StoredPlan:
    def __init__(self, model: nn.Module) -> None:
        self.paths = {id(module): path for path, module in model.named_modules()}
        # By the id of a module, and a name.
        self.activations: dict[tuple[int, str], PlannedActivation] = {}
        self.layers: dict[tuple[int, str], PlannedLayer] = {}
        self.places: dict[Quantizer, tuple[nn.Module, str]] = {}
        self._ids = {path: key for key, path in self.paths.items()}
        self._groups: dict[int, ChannelGroup] = defaultdict(lambda: ChannelGroup([], []))
        self._fitted: set[PlannedLayer] = set()
        recipes = list(state.recipes(model))
        for _, module, recipe in recipes:
            for name, activation in recipe["activations"].items():
                self._read_activation(module, name, activation)
        for _, module, recipe in recipes:
            for name, activation in recipe["activations"].items():
                if "addend" in activation and (found := self._at([activation["addend"]])):
                    self.activations[id(module), name].addend = found[0]
            for name, layer in recipe["layers"].items():
                self._read_layer(module, name, layer)
        for each in self.layers.values():
            if head := state.layer_entry(*self.places[each]).get("tied_to"):
                each.tied_to = self.layers.get((self._ids.get(head[0], 0), head[1]))
        groups = [group for group in self._groups.values() if group.activations and group.readers]
        self.plan = Plan([*self.activations.values()], [*self.layers.values()], groups)

    def _read_activation(self, module: nn.Module, name: str, entry: state.ActivationEntry) -> None:
        low, high = entry.get("live_range", ANY_VALUE)
        activation = PlannedActivation(
            entry["bits"],
            entry["positive_only"],
            entry["is_pinned"],
            state.is_symmetric(module, name),
            to_numpy(state.get_range(module, name)).copy(),
            _code(module, name, "top"),
            _array(module, name, "equalization"),
            (low, high),
        )
        self.activations[id(module), name], self.places[activation] = activation, (module, name)
        if "channel_group" in entry:
            self._groups[entry["channel_group"]].activations.append(activation)

    def _read_layer(self, module: nn.Module, name: str, entry: state.LayerEntry) -> None:
        layer = PlannedLayer(
            self.paths[id(module)],
            entry["weight_bits"],
            entry.get("group_size", 0),
            entry["dynamic_top"],
            [*(s for s in entry["sources"] if isinstance(s, int)), *self._at(entry["sources"])],
            self._at(entry["results"]),
            entry.get("rounding", "nearest"),
        )
        # An embedding has only copies of these, from the head that it is tied to.
        if "tied_to" not in entry:
            layer.saturating_code = _code(module, name, "headroom")
            layer.smoothing, layer.bias = (_array(module, name, r) for r in ("smoothing", "bias"))
        self.layers[id(module), name], self.places[layer] = layer, (module, name)
        if "channel_group" in entry:
            self._groups[entry["channel_group"]].readers.append(layer)

    def _at(self, sides: Any) -> list[PlannedActivation]:
        """Those that the model still has."""
        keys = ((self._ids.get(path, 0), name) for path, name in state.addresses(sides))
        return [self.activations[key] for key in keys if key in self.activations]

    def reset(self) -> None:
        """Forget what earlier algorithms did to the weights."""
        for activation in self.plan.activations:
            if activation.factors is not None:
                activation.factors.fill(1)
        for layer in self.plan.layers:
            if layer.smoothing is not None:
                layer.smoothing.fill(1)
            self._store_rounding(layer, None)

    def store(self) -> None:
        """Give the model the numbers that the plan holds now."""
        for activation in self.plan.activations:
            _write(*self.places[activation], activation_numbers(activation))
        for layer in self.plan.layers:
            _write(*self.places[layer], layer_numbers(layer))
            if layer.fitted is None and layer in self._fitted:
                self._store_rounding(layer, None)

    def store_fitted(self, layer: PlannedLayer, weight: Tensor, axis: int) -> None:
        """The same for one layer, whose smoothed weight this is."""
        _write(*self.places[layer], layer_numbers(layer))
        if (fitted := layer.fitted) is not None:
            moved, step = (
                torch.from_numpy(array).to(weight.device)
                for array in (fitted.values, fitted.grid.scale)
            )
            rounding = FittedRounding.of(weight, moved, step, axis, layer.group_size)
            self._store_rounding(layer, rounding)

    def _store_rounding(self, layer: PlannedLayer, rounding: FittedRounding | None) -> None:
        module, name = self.places[layer]
        for role in ("scale", "offset"):
            state.remove_tensor(module, name, role)
        self._fitted.discard(layer)
        if rounding is not None:
            self._fitted.add(layer)
            with torch.inference_mode(False):
                state.add_tensor(module, name, "scale", rounding.scale.clone())
                state.add_tensor(module, name, "offset", rounding.offset.clone())


def activation_numbers(activation: PlannedActivation) -> dict[str, Any]:
    """By the role of the tensor that stores each."""
    factors = activation.factors
    return {"range": activation.bounds, "top": activation.reduced_code, "equalization": factors}


def layer_numbers(layer: PlannedLayer) -> dict[str, Any]:
    head = layer.tied_to or layer
    return {"headroom": head.saturating_code, "smoothing": head.smoothing, "bias": layer.bias}


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def _array(module: nn.Module, name: str, role: str) -> np.ndarray | None:
    tensor = state.get_tensor(module, name, role)
    return None if tensor is None else to_numpy(tensor).copy()


def _code(module: nn.Module, name: str, role: str) -> int | None:
    tensor = state.get_tensor(module, name, role)
    return None if tensor is None else round(float(tensor))


@torch.no_grad()
def _write(module: nn.Module, name: str, numbers: dict[str, Any]) -> None:
    for role, array in numbers.items():
        if array is not None and (tensor := state.get_tensor(module, name, role)) is not None:
            tensor.copy_(torch.as_tensor(array, device=tensor.device))
