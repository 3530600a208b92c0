"""Apply a model's quantizers as its own code runs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_core.placement.graph import Kind
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.layer_call import RECURRENT, LayerCall, recurrent_weights
from qonnx_torch._quantize.interception.operators import classify, has_site
from qonnx_torch._quantize.interception.sites import Handler, Site, current_site
from qonnx_torch._quantize.training.activations import (
    quantize_activation,
    quantize_input_dynamically,
    quantize_input_in_blocks,
)
from qonnx_torch._quantize.training.weight_cache import reused
from qonnx_torch._quantize.training.weights import FittedRounding, quantize_weight
from qonnx_torch._support.torch_internals import is_in_place


@dataclass(frozen=True)
class QuantizedCall:
    """A call at which a recipe has quantizers."""

    module: nn.Module
    operator: str
    steps: state.Steps


class Quantizers(Handler):
    """Calibration and the like override what happens at each quantizer."""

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
            self.unknown_call(site, kind)
        if not steps:
            return func(*args, **kwargs)
        if site.lost_on_recompute and module.training:
            raise QonnxError(
                f"Activation checkpointing in {type(module).__name__} would recompute {operator} "
                "without its quantizer, and give wrong gradients. Checkpoint a submodule instead."
            )
        return self.apply(QuantizedCall(module, operator, steps), func, args, kwargs)

    def apply(
        self,
        call: QuantizedCall,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        module, steps = call.module, call.steps
        if call.operator in RECURRENT:
            index, tensors = recurrent_weights(args)
            rounded = self.recurrent_weights(module, steps["layer"], tensors)
            return func(*args[:index], rounded, *args[index + 1 :], **kwargs)
        if "layer" in steps:
            result = self.layer(module, steps, LayerCall(call.operator, func, args, kwargs))
        elif is_in_place(func) or kwargs.get("inplace"):
            # Autograd needs the input and the unrounded result, and every alias the rounded one.
            result = func(args[0].clone(), *args[1:], **kwargs)
            return args[0].copy_(self.activation(module, steps["output"], result))
        else:
            result = func(*args, **kwargs)
            if call.operator in ("cat", "concat"):
                self.concatenation(module, steps["output"], args[0] if args else kwargs["tensors"])
        return self.activation(module, steps["output"], result) if "output" in steps else result

    def is_off(self, module: nn.Module) -> bool:
        return False

    def unknown_call(self, site: Site, kind: Kind) -> None:
        """Sees each call that was not there when the quantizers were placed."""

    def concatenation(self, module: nn.Module, name: str, parts: list[Tensor]) -> None:
        """Sees the parts that the activation `name` joins."""

    def activation(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        bounds, max_code = state.get_range(module, name), state.get_max_code(module, name)
        symmetric = state.is_symmetric(module, name)
        if (factors := equalization_of(module, name, x)) is None:
            return quantize_activation(x, bounds, max_code, name, symmetric)
        # Export moves both products into the weights around them.
        rounded = quantize_activation(x * factors, bounds, max_code, name, symmetric)
        return (rounded * (1 / factors)).to(x.dtype)

    def layer(self, module: nn.Module, steps: state.Steps, call: LayerCall) -> Tensor:
        name = steps["layer"]
        entry, factors = state.layer_entry(module, name), state.get_factors(module, name)
        x = self.layer_input(module, steps, call.scaled_input(factors))
        weight = call.weight
        if entry["weight_bits"]:
            weight = _rounded_weight(module, name, call, factors)
        result = call.run(x, weight, state.get_tensor(module, name, "bias"))
        return call.scaled_result(result, factors)

    def layer_input(self, module: nn.Module, steps: state.Steps, x: Tensor) -> Tensor:
        entry = state.layer_entry(module, steps["layer"])
        if entry.get("is_blockwise"):
            return quantize_input_in_blocks(x, entry["group_size"])
        if max_code := entry["dynamic_top"]:
            return quantize_input_dynamically(x, max_code)
        return self.activation(module, steps["input"], x) if "input" in steps else x

    def recurrent_weights(
        self, module: nn.Module, name: str, tensors: list[Tensor]
    ) -> list[Tensor]:
        entry = state.layer_entry(module, name)
        bits, needs_zero = entry["weight_bits"], entry.get("needs_zero", False)

        def rounded(index: int, weight: Tensor) -> Tensor:
            compute = functools.partial(quantize_weight, weight, bits, needs_zero=needs_zero)
            return reused(module, (name, index, bits, needs_zero), [weight], compute)

        return [rounded(i, each) if each.ndim == 2 else each for i, each in enumerate(tensors)]


def equalization_of(module: nn.Module, name: str, x: Tensor) -> Tensor | None:
    factors = state.get_factors(module, name, "equalization")
    # On a path that calibration never took, the same call may get another tensor.
    if factors is None or x.ndim < factors.ndim or x.shape[-factors.ndim] != len(factors):
        return None
    return factors


def _rounded_weight(
    module: nn.Module, name: str, call: LayerCall, factors: Tensor | None
) -> Tensor:
    entry = state.layer_entry(module, name)
    bits, group_size = entry["weight_bits"], entry.get("group_size", 0)
    headroom, scale, offset = (
        state.get_tensor(module, name, role) for role in ("headroom", "scale", "offset")
    )
    fitted = None
    if scale is not None and offset is not None and offset.shape == call.weight.shape:
        fitted = FittedRounding(scale, offset)
        if module.training and torch.is_grad_enabled() and call.weight.requires_grad:
            entry["is_trained"] = True
    return reused(
        module,
        (name, bits, group_size, entry.get("needs_zero")),
        [call.weight, factors, headroom, scale],
        lambda: quantize_weight(
            call.scaled_weight(factors),
            bits,
            headroom,
            call.axis,
            group_size,
            fitted,
            entry.get("needs_zero", False),
        ),
        offset,
    )
