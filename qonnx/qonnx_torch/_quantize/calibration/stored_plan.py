"""Between the core's `Plan` and the recipes and tensors in which a model stores it."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qonnx_core.placement.graph import ANY_VALUE
from qonnx_core.placement.plan import ChannelGroup, Plan, PlannedActivation, PlannedLayer, Quantizer
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.training.weights import FittedRounding

Places = dict[Quantizer, tuple[nn.Module, str]]


class StoredPlan:
    """`places` has the module of each quantizer, and its name there."""

    def __init__(self, model: nn.Module, plan: Plan, places: Places) -> None:
        self.plan, self.places = plan, places
        self.paths = {id(module): path for path, module in model.named_modules()}
        # By the id of a module, and a name.
        self.activations = {(id(places[x][0]), places[x][1]): x for x in plan.activations}
        self.layers = {(id(places[x][0]), places[x][1]): x for x in plan.layers}

    @classmethod
    def read_from(cls, model: nn.Module) -> "StoredPlan":
        reader = _PlanReader(model)
        return cls(model, reader.plan, reader.places)

    def reset(self) -> None:
        """Forget what an earlier calibration did to the weights."""
        for activation in self.plan.activations:
            if activation.factors is not None:
                activation.factors.fill(1)
        for layer in self.plan.layers:
            if layer.smoothing is not None:
                layer.smoothing.fill(1)
            for role in ("scale", "offset"):
                state.remove_tensor(*self.places[layer], role)

    def store(self) -> None:
        """Give the model the numbers that the plan holds now, but for fitted weights."""
        for activation in self.plan.activations:
            _write(*self.places[activation], activation_numbers(activation))
        for layer in self.plan.layers:
            _write(*self.places[layer], layer_numbers(layer))

    def store_fitted(self, layer: PlannedLayer, weight: Tensor, axis: int) -> None:
        """All numbers of one layer, whose smoothed weight this is."""
        module, name = self.places[layer]
        _write(module, name, layer_numbers(layer))
        if (fitted := layer.fitted) is not None:
            moved, step = (
                torch.from_numpy(array).to(weight.device)
                for array in (fitted.values, fitted.grid.scale)
            )
            rounding = FittedRounding.of(weight, moved, step, axis, layer.group_size)
            with torch.inference_mode(False):
                state.add_tensor(module, name, "scale", rounding.scale.clone())
                state.add_tensor(module, name, "offset", rounding.offset.clone())


class _PlanReader:
    def __init__(self, model: nn.Module) -> None:
        self.places: Places = {}
        # By the path of a module, and a name.
        self._activations: dict[state.Address, PlannedActivation] = {}
        self._layers: dict[state.Address, PlannedLayer] = {}
        self._entries: dict[PlannedActivation, state.ActivationEntry] = {}
        self._groups: dict[int, ChannelGroup] = defaultdict(lambda: ChannelGroup([], []))
        recipes = list(state.recipes(model))
        for path, module, recipe in recipes:
            for name, activation in recipe["activations"].items():
                self._read_activation(path, module, name, activation)
        for path, module, recipe in recipes:
            for name, activation in recipe["activations"].items():
                for role in state.LINKS:
                    if found := self._at([activation.get(role, 0)]):
                        setattr(self._activations[path, name], role, found[0])
            for name, layer in recipe["layers"].items():
                self._read_layer(path, module, name, layer)
            for steps in recipe["sites"].values():
                if own := self._activations.get((path, steps.get("input", ""))):
                    own.reader = self._layers[path, steps["layer"]]
        for each in self._layers.values():
            if head := state.layer_entry(*self.places[each]).get("tied_to"):
                each.tied_to = self._layers.get((head[0], head[1]))
        groups = [group for _, group in sorted(self._groups.items()) if group.activations]
        for group in groups:
            group.activations.sort(key=lambda x: self._entries[x].get("place_in_group", 0))
        self.plan = Plan([*self._activations.values()], [*self._layers.values()], groups)

    def _read_activation(
        self, path: str, module: nn.Module, name: str, entry: state.ActivationEntry
    ) -> None:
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
            name=(path, name),
        )
        self._activations[path, name], self.places[activation] = activation, (module, name)
        self._entries[activation] = entry
        if "channel_group" in entry:
            self._groups[entry["channel_group"]].activations.append(activation)

    def _read_layer(self, path: str, module: nn.Module, name: str, entry: state.LayerEntry) -> None:
        layer = PlannedLayer(
            path,
            entry["weight_bits"],
            entry.get("group_size", 0),
            entry["dynamic_top"],
            entry.get("is_blockwise", False),
            [*(s for s in entry["sources"] if isinstance(s, int)), *self._at(entry["sources"])],
            self._at(entry["results"]),
            entry.get("rounding", "nearest"),
            needs_zero=entry.get("needs_zero", False),
            name=(path, name, "layer"),
        )
        # An embedding has only copies of these, from the head that it is tied to.
        if "tied_to" not in entry:
            layer.saturating_code = _code(module, name, "headroom")
            layer.smoothing, layer.bias = (_array(module, name, r) for r in ("smoothing", "bias"))
        self._layers[path, name], self.places[layer] = layer, (module, name)
        if "channel_group" in entry:
            self._groups[entry["channel_group"]].readers.append(layer)

    def _at(self, sides: Any) -> list[PlannedActivation]:
        """Those that the model still has."""
        return [self._activations[k] for k in state.addresses(sides) if k in self._activations]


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
