"""Apply a model's quantizers as its own code runs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qonnx_runtime import QonnxError
from qonnx_torch._quantize import state
from qonnx_torch._quantize.operators import (
    LAYERS,
    Kind,
    by_position,
    classify,
    has_site,
    is_in_place,
)
from qonnx_torch._quantize.quantizers import quantize_activation, quantize_weight
from qonnx_torch._quantize.sites import Site, current_site, run_in_scope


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
        return _run_eagerly(self.module, apply_quantizers, call)


# Compiled code has other frames, so its sites would not be found.
_run_eagerly = torch.compiler.disable(run_in_scope)


def wrap_method(module: nn.Module, name: str) -> None:
    if not isinstance(vars(module).get(name), QuantizedMethod):
        vars(module)[name] = QuantizedMethod(module, name)


def apply_quantizers(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    operator, kind = classify(func, kwargs)
    if not has_site(kind):
        return func(*args, **kwargs)
    site = current_site(operator)
    module = site.module
    steps = (state.recipe_of(module) or {}).get(site.key)
    if steps is None and not module.training:
        _warn_if_missed(site, operator, kind)
    if not steps:
        return func(*args, **kwargs)
    if site.lost_on_recompute and module.training:
        raise QonnxError(
            f"Activation checkpointing in {type(module).__name__} would recompute {operator} "
            "without its quantizer, and give wrong gradients. Checkpoint a submodule instead."
        )

    operands, kwargs = by_position(args, kwargs)
    if "input" in steps:
        operands[0] = _quantized(operands[0], module, steps["input"])
    if "weight" in steps:
        operands[1] = quantize_weight(operands[1], state.get_weight_limits(module, steps["weight"]))
    if "output" not in steps:
        return func(*operands, **kwargs)
    if not is_in_place(func, kwargs):
        return _quantized(func(*operands, **kwargs), module, steps["output"])
    # Autograd needs the unrounded result, and every alias must see the rounded one.
    result = func(operands[0].clone(), *operands[1:], **kwargs)
    return operands[0].copy_(_quantized(result, module, steps["output"]))


def _quantized(x: torch.Tensor, module: nn.Module, name: str) -> torch.Tensor:
    return quantize_activation(x, *state.get_activation(module, name), name)


def _warn_if_missed(site: Site, operator: str, kind: Kind) -> None:
    recipe = state.recipe_of(site.module) or {}
    has_twin = any(steps and key.startswith(f"{operator} at") for key, steps in recipe.items())
    if kind in LAYERS or has_twin:
        warnings.warn(
            f"{type(site.module).__name__} calls {site.key}, which calibration never saw, so it "
            "stays in float. If its code or the path taken has changed, run quantize again.",
            stacklevel=2,
        )
