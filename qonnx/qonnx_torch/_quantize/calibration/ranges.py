"""Set the ranges of a quantized model, and all else that depends on data."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_torch._quantize.calibration.batches import Batches
from qonnx_torch._quantize.calibration.bias_correction import correct_biases
from qonnx_torch._quantize.calibration.float_pass import Address, FloatPass, squared_error
from qonnx_torch._quantize.calibration.histogram import Histogram
from qonnx_torch._quantize.calibration.saturation import avoid_saturation
from qonnx_torch._quantize.calibration.smoothing import smooth
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.handler import Quantizers

Ranges = Literal["least_error", "min_max", "percentile"]

# The higher, the less it clips. A model's own outputs decide: transformers need their outliers.
_POWERS = (2.0, 4.0, math.inf)
# A part of a concatenation with less than this share of its range has lost four bits.
_CRUSHED = 1 / 16


def check_method(ranges: Ranges, percentile: float) -> None:
    if ranges not in get_args(Ranges):
        raise QonnxError(f"Expected ranges to be one of {get_args(Ranges)}, not {ranges!r}.")
    if not isinstance(percentile, int | float) or not 50 < percentile <= 100:
        raise QonnxError(f"Expected percentile to be above 50 and at most 100: {percentile!r}.")


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@torch.no_grad()
def run_calibration(model: nn.Module, batches: Batches, ranges: Ranges, percentile: float) -> None:
    smooth(model, batches)
    observer = _Observer(model)
    for run in batches.each():
        run(observer)

    def bounds(address: Address, top: int, power: float = _POWERS[1]) -> Tensor:
        histogram, stored = observer.histograms.get(address), observer.range_at(address)
        if histogram is None or observer.activation_at(address)["is_pinned"]:
            return stored
        if ranges == "least_error":
            return histogram.best_range(top, power if top >= 127 else 2).to(stored.device)
        return histogram.between(100 if ranges == "min_max" else percentile).to(stored.device)

    def store_ranges(power: float) -> None:
        for address in observer.histograms:
            top = observer.top_at(address)
            observer.range_at(address).copy_(bounds(address, top, power))

    avoid_saturation(model, batches, bounds)
    correct_biases(model, batches)
    errors = {_POWERS[0]: 0.0}
    if ranges == "least_error":
        expected = batches.run_few(FloatPass(model))
        for power in _POWERS:
            store_ranges(power)
            errors[power] = _distance(batches.run_few(_AlwaysOn()), expected)
    store_ranges(min(errors, key=errors.__getitem__))
    observer.warn_of_crushed_parts()


def _distance(outputs: list[Tensor], expected: list[Tensor]) -> float:
    """Outputs that cannot be compared, such as a list of detections, count as equal."""
    pairs = zip(outputs, expected, strict=False)
    errors = (squared_error(a, b) for a, b in pairs if a.shape == b.shape)
    return sum(error for error in errors if math.isfinite(error))


class _AlwaysOn(Quantizers):
    def is_off(self, module: nn.Module) -> bool:
        return False


class _Observer(FloatPass):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.histograms: dict[Address, Histogram] = defaultdict(Histogram)
        self._parts: dict[Address, dict[int, float]] = defaultdict(dict)

    def activation(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        address = self.address(module, name)
        seen = x.relu() if self.activation_at(address)["positive_only"] else x
        if not self.histograms[address].add(seen):
            raise self.not_finite(module, "takes" if name.endswith("_input") else "gives")
        return x

    def concatenation(self, module: nn.Module, name: str, parts: list[Tensor]) -> None:
        reaches = self._parts[self.address(module, name)]
        for index, part in enumerate(parts):
            if part.numel():
                span = float(part.max().clamp(min=0) - part.min().clamp(max=0))
                reaches[index] = max(reaches.get(index, 0.0), span)

    def warn_of_crushed_parts(self) -> None:
        for address, reaches in self._parts.items():
            low, high = self.range_at(address).tolist()
            shares = {index: span / (high - low) for index, span in reaches.items() if span}
            if shares and shares[index := min(shares, key=shares.__getitem__)] < _CRUSHED:
                levels = round(shares[index] * self.top_at(address)) + 1
                warnings.warn(
                    f"The concatenation '{'.'.join(filter(None, address))}' has one range for all "
                    f"its parts, which leaves part {index} only {levels} levels. Scale the parts "
                    "alike, or give the layers after it 16 activation bits.",
                    stacklevel=5,
                )


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    """A copy of the entries of the `state_dict` that calibration changes."""
    own = model.state_dict().items()
    return {k: v.clone() for k, v in own if k.rpartition(".")[2].startswith(state.PREFIX)}
