"""Run a quantized model for its user, and say when a quantizer no longer fires.

That happens when the model's code or its modules change after `quantize`. A quantizer that a
branch skips, together with its layer, is not lost.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from qonnx_core.errors import QonnxError
from qonnx_core.placement.graph import LAYERS, Kind
from qonnx_core.text import listed
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.handler import QuantizedCall, Quantizers
from qonnx_torch._quantize.interception.sites import Site, running_modules
from qonnx_torch._support.notices import notify
from qonnx_torch._support.trees import tensors_in


class WatchedQuantizers(Quantizers):
    """For one call of a model, or of one of its modules."""

    def __init__(self) -> None:
        # Modules go by their ids, since a user's may define `==`.
        self._fired: set[tuple[int, str]] = set()
        self._applied = 0
        self._entered: set[int] = set()
        self._unknown: dict[tuple[int, str], nn.Module] = {}
        # The modules that were running during a layer call that calibration never saw.
        self._around_unknown_layers: dict[int, nn.Module] = {}
        # The ids of the weights that any call has read, and of those that one read in float.
        self._read: set[int] = set()
        self._read_in_float: set[int] = set()

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        applied = self._applied
        result = super().__call__(func, args, kwargs)
        if isinstance(result, torch.Tensor):
            weights = [id(x) for x in tensors_in((args, kwargs)) if _is_weight(x)]
            self._read.update(weights)
            self._read_in_float.update(weights if self._applied == applied else ())
        return result

    def is_off(self, module: nn.Module) -> bool:
        return state.IS_OFF in vars(module)

    def entered(self, module: nn.Module) -> None:
        self._entered.add(id(module))

    def apply(
        self,
        call: QuantizedCall,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        self._applied += "layer" in call.steps
        self._fired.update((id(call.module), str(name)) for name in call.steps.values())
        return super().apply(call, func, args, kwargs)

    def unknown_call(self, site: Site, kind: Kind) -> None:
        module = site.module
        if kind in LAYERS and module.training:
            self._around_unknown_layers |= {id(each): each for each in running_modules()}
        if module.training:
            # It may be an auxiliary head. What has fired by the end will tell.
            self._unknown[id(module), site.operator] = module
            if kind in LAYERS and torch.is_grad_enabled():
                _refuse_other_branches()
        elif kind is Kind.CONV or site.operator == "linear" or [*_names_at(module, site.operator)]:
            notify(
                f"{type(module).__name__} calls {site.key}, which calibration never saw, so it "
                "stays in float. If its code or the path taken has changed, run quantize again."
            )

    def finished(self, module: nn.Module, method: str, result: Any) -> None:
        lost = [
            f"{type(owner).__name__}.{name}"
            for (_, operator), owner in self._unknown.items()
            for name in _names_at(owner, operator)
            if (id(owner), name) not in self._fired
        ]
        lost = lost or self._reworded_layers(module)
        if not lost and method == "forward" and state.is_root(module) and not self.is_off(module):
            lost = self._lost_in(module)
        if lost:
            notify(
                f"Quantizers that calibration placed no longer run, so those steps are in float: "
                f"{listed(lost)}. The model's code or its modules have changed, as by a rewording "
                "or a fuse(). Make such changes first, and then run quantize."
            )

    def _reworded_layers(self, outermost: nn.Module) -> list[str]:
        """Those that did not fire, although their work was done by another function or module."""
        owners = dict(self._around_unknown_layers)
        if self._read_in_float:
            owners |= {id(each): each for each in outermost.modules() if self._ran_in_float(each)}
        return [
            f"{type(owner).__name__}.{name}"
            for owner in owners.values()
            for name in _layers_of(owner)
            if (id(owner), name) not in self._fired and not self.is_off(owner)
        ]

    def _ran_in_float(self, module: nn.Module) -> bool:
        """No branch skipped a weight of its own, and yet it has more than layers that fired."""
        if not (layers := _layers_of(module)):
            return False
        weights = {id(x) for x in module.parameters(recurse=False) if _is_weight(x)}
        fired = sum((id(module), name) in self._fired for name in layers)
        return (
            fired < len(weights) and weights <= self._read and bool(weights & self._read_in_float)
        )

    def _lost_in(self, root: nn.Module) -> list[str]:
        placed = state.placed_quantizers(root)
        if len(self._fired) == len(placed):
            return []
        owners = {path: module for path, module, _ in state.recipes(root)}
        present = set(state.quantizer_addresses(root))
        lost = [address for address in placed if address not in present]

        def has_fired(address: state.Address) -> bool:
            return address in present and (id(owners[address[0]]), address[1]) in self._fired

        for path, module, recipe in state.recipes(root):
            for name, entry in recipe["layers"].items():
                if not has_fired((path, name)):
                    continue
                sources, results = (
                    state.addresses(entry["sources"]),
                    state.addresses(entry["results"]),
                )
                if not any(map(has_fired, results)):
                    lost += results
                # A layer that was called again from elsewhere may have a quantizer of its own.
                if not any(map(has_fired, sources)) and len(sources) == len(entry["sources"]):
                    lost += [a for a in sources if id(owners.get(a[0], module)) in self._entered]
        return [".".join(filter(None, address)) for address in dict.fromkeys(lost)]


def _is_weight(x: torch.Tensor) -> bool:
    return isinstance(x, nn.Parameter) and x.ndim > 1


def _layers_of(module: nn.Module) -> list[str]:
    return list(recipe["layers"]) if (recipe := state.recipe_of(module)) else []


def _names_at(module: nn.Module, operator: str) -> Iterator[str]:
    """Those of the quantizers that `module` has at calls of this function."""
    for key, steps in vars(module)[state.RECIPE]["sites"].items():
        if key.startswith(f"{operator} at"):
            yield from dict.fromkeys(steps.values())


def _refuse_other_branches() -> None:
    for module in reversed(running_modules()):
        if (recipe := state.recipe_of(module)) and recipe["writes_weights"]:
            raise QonnxError(
                f"{type(module).__name__} trains through other layers than the one that it "
                "writes and runs in eval mode, so training would not see that one's rounding. "
                "Fuse the branches for good and quantize that model, or train under in_float and "
                "then calibrate."
            )
