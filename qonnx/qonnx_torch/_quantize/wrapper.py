"""Apply a model's quantizers as its own code runs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_torch._quantize import state
from qonnx_torch._quantize.layer_call import LayerCall
from qonnx_torch._quantize.operators import (
    LAYERS,
    WITH_WEIGHT,
    Kind,
    classify,
    has_site,
    is_in_place,
)
from qonnx_torch._quantize.quantizers import (
    quantize_activation,
    quantize_input_dynamically,
    quantize_weight,
)
from qonnx_torch._quantize.sites import Site, current_site, run_in_scope, running_modules
from qonnx_torch._support.copying import Model, private_copy


# Pickled models refer to this class by its module and name.
class QuantizedMethod:
    """Stands in for one method on one module.

    Hooks would not do: they miss a direct `.forward()`, and leave the mode on after Ctrl-C.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.own = vars(module).get(name)
        self.version = state.FORMAT_VERSION

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state.check_version(stored["version"])
        vars(self).update(stored)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The method itself. `inspect.signature` looks here."""
        return self.own or getattr(type(self.module), self.name).__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self.__wrapped__, *args, **kwargs)
        return _run_eagerly(self.module, _QUANTIZERS, call)


# Compiled code has other frames, so its sites would not be found.
_run_eagerly = torch.compiler.disable(run_in_scope)


def wrap_method(module: nn.Module, name: str) -> None:
    if not isinstance(vars(module).get(name), QuantizedMethod):
        vars(module)[name] = QuantizedMethod(module, name)


def float_copy(model: Model) -> Model:
    """A copy that is ready for quantizers, but has none yet."""
    qmodel = private_copy(model)
    if any(state.recipes(qmodel)):
        raise QonnxError("The model is quantized already. Pass the float model that it came from.")
    for module in qmodel.modules():
        wrap_method(module, "forward")
        vars(module)[state.RECIPE] = state.empty_recipe()
    return qmodel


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
        self, module: nn.Module, steps: state.Steps, layer: state.Layer, call: LayerCall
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


_QUANTIZERS = Quantizers()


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
