"""Handlers that run a quantized model with only some of its quantizers, or watch it in float."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qonnx_core.algorithms.layer_input import LayerInput
from qonnx_core.calibration.runner import Observer
from qonnx_core.errors import QonnxError
from qonnx_core.placement.plan import PlannedActivation, PlannedLayer, Quantizer
from qonnx_torch._quantize.calibration.stored_plan import StoredPlan, to_numpy
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.handler import Quantizers, equalization_of
from qonnx_torch._quantize.interception.layer_call import LayerCall
from qonnx_torch._quantize.running import floats_in
from qonnx_torch._quantize.training.weights import quantize_weight
from qonnx_torch._support.copying import describe_module


class PartialPass(Quantizers):
    def __init__(self, stored: StoredPlan, active: Collection[Quantizer] = ()) -> None:
        self.stored, self._active = stored, active
        # What the model last returned, for a `forward` that does not hand it on.
        self.outputs: dict[str, Tensor] = {}

    def is_off(self, module: nn.Module) -> bool:
        """`forward` may call another quantized model too."""
        return id(module) not in self.stored.paths

    def finished(self, module: nn.Module, method: str, result: Any) -> None:
        if not self.is_off(module):
            self.outputs = floats_in(result)

    def activation(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        is_active = self.stored.activations[id(module), name] in self._active
        return super().activation(module, name, x) if is_active else x

    def layer(self, module: nn.Module, steps: state.Steps, call: LayerCall) -> Tensor:
        if self.stored.layers[id(module), steps["layer"]] in self._active:
            return super().layer(module, steps, call)
        return call.run(call.x, call.weight)

    def recurrent_weights(
        self, module: nn.Module, name: str, tensors: list[Tensor]
    ) -> list[Tensor]:
        is_active = self.stored.layers[id(module), name] in self._active
        return super().recurrent_weights(module, name, tensors) if is_active else tensors


class IsolatedPass(PartialPass):
    """For the noise of some layers alone.

    A bias, and weights that were rounded in sequence, make up for other layers' errors, and are
    wrong without those. So they give way to the nearest rounding, less its mean error.
    """

    def activation(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        result, factors = super().activation(module, name, x), equalization_of(module, name, x)
        if factors is None or not self._corrects_means:
            return result
        errors = self.stored.activations[id(module), name].felt_errors(x, result)
        return result - _channel_means(errors, factors.ndim + 1)

    def layer(self, module: nn.Module, steps: state.Steps, call: LayerCall) -> Tensor:
        name = steps["layer"]
        layer = self.stored.layers[id(module), name]
        if layer in self._active and layer.is_rounded_in_sequence:
            factors, bits = state.get_factors(module, name), layer.weight_bits
            weight = call.scaled_weight(factors)
            weight = quantize_weight(
                weight,
                bits,
                layer.saturating_code,
                call.axis,
                layer.group_size,
                None,
                layer.needs_zero,
            )
            result = call.run(self.layer_input(module, steps, call.scaled_input(factors)), weight)
        else:
            result = super().layer(module, steps, call)
        if layer not in self._active or layer.bias is None:
            return result
        return result + _channel_means(call.run(call.x, call.weight) - result, call.weight.ndim)

    @cached_property
    def _corrects_means(self) -> bool:
        return any(layer.bias is not None for layer in self.stored.plan.layers)


class MeanPass(PartialPass):
    """Notes each channel's mean in the layers' results. Given those in float, it restores them."""

    def __init__(self, stored: StoredPlan, exact: "MeanPass | None" = None) -> None:
        super().__init__(stored, () if exact is None else stored.plan.quantizers)
        self._exact = exact
        # For each call: the means in float, or else what was added.
        self.means: dict[PlannedLayer, list[Tensor]] = defaultdict(list)

    def layer(self, module: nn.Module, steps: state.Steps, call: LayerCall) -> Tensor:
        result, layer = (
            super().layer(module, steps, call),
            self.stored.layers[id(module), steps["layer"]],
        )
        if layer.bias is None or not result.numel():
            return result
        mean, own = _channel_means(result, call.weight.ndim), self.means[layer]
        if self._exact is None:
            own.append(mean)
        elif len(own) < len(wanted := self._exact.means[layer]):
            own.append(wanted[len(own)] - mean)
            return result + own[-1]
        return result


def _channel_means(x: Tensor, rank: int) -> Tensor:
    """Shaped to broadcast against `x`. With its batch axis, a layer's tensor has this rank."""
    channels = _channels_second(x, rank)
    means = channels.mean([0, *range(2, rank)], dtype=torch.float32).to(x.dtype)
    return means.nan_to_num(0, 0, 0).reshape(-1, *[1] * (rank - 2))


class ObservedPass(PartialPass):
    """Shows an observer the tensors that it wants."""

    def __init__(self, stored: StoredPlan, observer: Observer) -> None:
        super().__init__(stored)
        self._observer = observer
        # The first place that met NaN or infinity.
        self.not_finite: QonnxError | None = None
        # For each concatenation, the widest span of each of its parts.
        self.part_spans: dict[PlannedActivation, dict[int, float]] = defaultdict(dict)
        # A call of each layer, without its input.
        self.calls: dict[PlannedLayer, LayerCall] = {}
        self._last: tuple[PlannedLayer | None, int] = None, 0

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        layer, result = self._last
        if func is F.batch_norm and layer and id(args[0]) == result and args[2] is not None:
            gain = (args[2].float() + kwargs["eps"]).rsqrt()
            weight = kwargs["weight"]
            self._observer.batch_norm(layer, to_numpy(gain if weight is None else gain * weight))
        return super().__call__(func, args, kwargs)

    def activation(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        self._show(module, name, x, "gives")
        return x

    def layer(self, module: nn.Module, steps: state.Steps, call: LayerCall) -> Tensor:
        layer = self.stored.layers[id(module), steps["layer"]]
        if "input" in steps:
            self._show(module, steps["input"], _channels_second(call.x, call.weight.ndim), "takes")
        elif layer.dynamic_code and not is_finite(call.x):
            # One such value spoils the range of all others.
            raise self._error(module, "takes")
        if layer.rounding == "auto" and layer not in self.calls:
            self.calls[layer] = call.without_input()
        result = call.run(call.x, call.weight)
        if layer in self._observer.wanted and call.x.numel():
            self._observer.layer(layer, layer_input(call, call.x, call.weight))
            self._last = layer, id(result)
        return result

    def concatenation(self, module: nn.Module, name: str, parts: list[Tensor]) -> None:
        spans = self.part_spans[self.stored.activations[id(module), name]]
        for index, part in enumerate(parts):
            if part.numel():
                span = float(part.max().clamp(min=0) - part.min().clamp(max=0))
                spans[index] = max(spans.get(index, 0.0), span)

    def _show(self, module: nn.Module, name: str, x: Tensor, verb: str) -> None:
        if not is_finite(x):
            self.not_finite = self.not_finite or self._error(module, verb)
            x = x.nan_to_num(0, 0, 0)
        activation = self.stored.activations[id(module), name]
        if activation in self._observer.wanted and x.numel():
            self._observer.activation(activation, to_numpy(x))

    def _error(self, module: nn.Module, verb: str) -> QonnxError:
        return QonnxError(
            f"{describe_module(self.stored.paths[id(module)], module)} {verb} NaN or infinity, so "
            "it has no range. Check that batch and the model's weights."
        )


def is_finite(x: Tensor) -> bool:
    # A sum is the quicker test, but can overflow.
    return bool(x.sum().isfinite() or x.isfinite().all())


def layer_input(call: LayerCall, x: Tensor, weight: Tensor) -> LayerInput:
    """`x` and `weight` of a Conv or a Linear, laid out as the algorithms take them."""
    x = _channels_second(x, weight.ndim)
    return LayerInput(_finite_array(x), _finite_array(weight.movedim(call.axis, 0)), call.window())


def _channels_second(x: Tensor, rank: int) -> Tensor:
    return x.reshape(-1, *x.shape[1 - rank :])


def _finite_array(x: Tensor) -> np.ndarray:
    # `Tensor.numpy` would mark a weight as shared for good, and export could then not borrow it.
    finite = x if is_finite(x) else x.nan_to_num(0, 0, 0)
    return np.from_dlpack(finite.detach().float().cpu())
