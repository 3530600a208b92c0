"""Apply a model's quantizers as its own code runs."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_core.placement.graph import LAYERS, WITH_WEIGHT, Kind
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._quantize.interception.operators import (
    classify,
    has_site,
    is_in_place,
)
from qonnx_torch._quantize.interception.sites import Site, current_site, running_modules
from qonnx_torch._quantize.training.quantizers import (
    quantize_activation,
    quantize_input_dynamically,
    quantize_weight,
)


class Quantizers:
    """A handler for `sites`. Calibration and the like override what happens at each quantizer."""

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operator, kind = classify(func, kwargs)
        if not has_site(kind):
            return func(*args, **kwargs)
        site = current_site(operator)
        module = site.module
        if (recipe := state.recipe_of(module)) is None:
            return func(*args, **kwargs)
        if kind is Kind.NORM and recipe["has_frozen_norm"] and args[1] is not None:
            kwargs = {**kwargs, "training": False}
        if self.is_off(module):
            return func(*args, **kwargs)
        if (steps := recipe["sites"].get(site.key)) is None:
            _check_unknown(site, recipe, operator, kind)
        if not steps:
            return func(*args, **kwargs)
        if site.lost_on_recompute and module.training:
            raise QonnxError(
                f"Activation checkpointing in {type(module).__name__} would recompute {operator} "
                "without its quantizer, and give wrong gradients. Checkpoint a submodule instead."
            )

        if kind in WITH_WEIGHT and "layer" in steps:
            call = LayerCall(operator, func, args, kwargs)
            result = self.layer(module, steps, recipe["layers"][steps["layer"]], call)
        elif is_in_place(func, kwargs):
            # Autograd needs the unrounded result, and every alias must see the rounded one.
            result = func(args[0].clone(), *args[1:], **kwargs)
            return args[0].copy_(self.activation(module, steps["output"], result))
        else:
            result = func(*args, **kwargs)
            if operator in ("cat", "concat"):
                self.concatenation(module, steps["output"], args[0] if args else kwargs["tensors"])
        return self.activation(module, steps["output"], result) if "output" in steps else result

    def is_off(self, module: nn.Module) -> bool:
        return state.IS_OFF in vars(module)

    def activation(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        bounds, top = state.get_range(module, name), state.get_top(module, name)
        return quantize_activation(x, bounds, top, name, state.is_symmetric(module, name))

    def layer(
        self, module: nn.Module, steps: state.Steps, layer: state.LayerEntry, call: LayerCall
    ) -> Tensor:
        x, weight = call.smoothed(state.get_tensor(module, steps["layer"], "smoothing"))
        if layer["dynamic_top"]:
            x = quantize_input_dynamically(x, layer["dynamic_top"])
        elif "input" in steps:
            x = self.activation(module, steps["input"], x)
        if layer["weight_bits"]:
            headroom = state.get_tensor(module, steps["layer"], "headroom")
            weight = quantize_weight(weight, layer["weight_bits"], headroom, call.axis)
        return call.run(x, weight, state.get_tensor(module, steps["layer"], "bias"))

    def concatenation(self, module: nn.Module, name: str, parts: list[Tensor]) -> None:
        """Sees the parts that the activation `name` joins."""


def _check_unknown(site: Site, recipe: state.Recipe, operator: str, kind: Kind) -> None:
    if site.module.training:
        writers = [m for m in running_modules() if (state.recipe_of(m) or recipe)["writes_weights"]]
        if writers and kind in LAYERS and torch.is_grad_enabled():
            raise QonnxError(
                f"{type(writers[-1]).__name__} trains through other layers than the one that it "
                "writes and runs in eval mode, so training would not see that one's rounding. "
                "Fuse the branches for good and quantize that model, or train under in_float and "
                "then calibrate."
            )
        return
    sites = recipe["sites"].items()
    has_twin = any(steps and key.startswith(f"{operator} at") for key, steps in sites)
    if kind is Kind.CONV or operator == "linear" or has_twin:
        warnings.warn(
            f"{type(site.module).__name__} calls {site.key}, which calibration never saw, so it "
            "stays in float. If its code or the path taken has changed, run quantize again.",
            stacklevel=2,
        )
