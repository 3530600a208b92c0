"""`sensitivity`: rank the layers by the error that each causes at the model's outputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from qonnx_core.errors import QonnxError
from qonnx_core.text import as_table
from qonnx_torch._quantize.calibration.batches import Batches, Forward
from qonnx_torch._quantize.calibration.float_pass import Address, FloatPass, addresses
from qonnx_torch._quantize.calibration.ranges import in_eval_mode
from qonnx_torch._quantize.checkpoints import state
from qonnx_torch._quantize.interception.handler import Quantizers
from qonnx_torch._quantize.interception.layer_call import LayerCall


@dataclass(frozen=True)
class LayerSensitivity:
    # The module's name, as `rules` takes it.
    name: str
    # Signal to noise at the outputs, in dB, with this module's layers alone quantized.
    decibels: float


@dataclass(frozen=True)
class Sensitivity:
    layers: tuple[LayerSensitivity, ...]

    def __str__(self) -> str:
        rows = [(layer.name, f"{layer.decibels:.1f}") for layer in self.layers]
        return as_table(("layer", "signal to noise, dB"), rows)


def sensitivity(
    model: nn.Module, batches: Iterable[Any], *, forward: Forward | None = None
) -> Sensitivity:
    """Quantize one layer at a time, with its input and output, and compare with float.

    Args:
        model: A model from `quantize`.
        batches: As for `quantize`. Each costs a forward pass for every layer.
        forward: As for `quantize`. It has to return the outputs.

    Returns:
        `.layers`, the worst first, each with `name` and `decibels`. It prints as a table.
    """
    model = state.root_of(model)
    feed, plain = Batches(model, batches, forward, verbose=False), FloatPass(model)
    inputs = {side for *_, recipe in state.recipes(model) for side in _sides(recipe, "sources")}
    alone = {
        p: _Alone(model, p, recipe, inputs)
        for p, _, recipe in state.recipes(model)
        if recipe["layers"]
    }
    signal, noise = 0.0, dict.fromkeys(alone, 0.0)
    with in_eval_mode(model):
        for run in feed.each():
            expected = run(plain)
            signal += sum(float(y.square().sum()) for y in expected)
            for path, handler in alone.items():
                pairs = zip(run(handler), expected, strict=True)
                noise[path] += sum(float((a - b).square().sum()) for a, b in pairs)
    if not 0 < signal < math.inf:
        raise QonnxError(
            "Expected finite float outputs to compare, not all zero. If you pass `forward`, "
            "let it return them."
        )
    rows = [
        LayerSensitivity(path, 10 * math.log10(signal / noise[path]) if noise[path] else math.inf)
        for path in alone
    ]
    return Sensitivity(tuple(sorted(rows, key=lambda row: row.decibels)))


def _sides(recipe: state.Recipe, key: Literal["sources", "results"]) -> set[Address]:
    return {side for layer in recipe["layers"].values() for side in addresses(layer[key])}


class _Alone(FloatPass):
    def __init__(
        self, model: nn.Module, path: str, recipe: state.Recipe, inputs: set[Address]
    ) -> None:
        super().__init__(model)
        self._module = self.modules[path]
        # One that is another layer's input is that layer's to answer for.
        self._active = _sides(recipe, "sources") | (_sides(recipe, "results") - inputs)

    def activation(self, module: nn.Module, name: str, x: Tensor) -> Tensor:
        is_active = self.address(module, name) in self._active
        return Quantizers.activation(self, module, name, x) if is_active else x

    def layer(
        self, module: nn.Module, steps: state.Steps, layer: state.LayerEntry, call: LayerCall
    ) -> Tensor:
        if module is not self._module:
            return call.run(call.x, call.weight)
        return Quantizers.layer(self, module, steps, layer, call)
