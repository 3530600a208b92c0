"""Collect the values that each quantizer will see, with the model running in float."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qonnx_runtime import QonnxError
from qonnx_torch._copying import describe_module
from qonnx_torch._quantize.histogram import Histogram
from qonnx_torch._quantize.operators import by_position, classify, has_site
from qonnx_torch._quantize.placement import Activation, Placement
from qonnx_torch._quantize.sites import current_site


class Calibration:
    """A handler for `sites.handled_by` that changes no value."""

    def __init__(self, model: nn.Module, placement: Placement) -> None:
        self.histograms = {activation: Histogram() for activation in placement.activations}
        self.devices: dict[int, torch.device] = {}
        self._placement = placement
        self._paths = {id(module): path for path, module in model.named_modules()}

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operator, kind = classify(func, kwargs)
        if not has_site(kind):
            return func(*args, **kwargs)
        identity = current_site(operator).identity
        if activation := self._placement.inputs.get(identity):
            self._observe(activation, by_position(args, kwargs)[0][0], "takes")
        result = func(*args, **kwargs)
        if activation := self._placement.outputs.get(identity):
            self._observe(activation, result, "gives")
        if self._placement.steps.get(identity):
            self.devices[identity[0]] = result.device
        return result

    def _observe(self, activation: Activation, x: Tensor, verb: str) -> None:
        if not self.histograms[activation].add(x.relu() if activation.positive_only else x):
            where = describe_module(self._paths[id(activation.module)], activation.module)
            raise QonnxError(
                f"{where} {verb} NaN or infinity, so it has no range. Check that batch and the "
                "model's weights."
            )
