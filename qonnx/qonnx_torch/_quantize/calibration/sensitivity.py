"""`sensitivity`: rank the layers by the error that each causes at the model's outputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from qonnx_core.errors import QonnxError
from qonnx_core.text import as_table
from qonnx_torch._quantize.calibration.batches import Batches, Forward
from qonnx_torch._quantize.calibration.passes import IsolatedPass, PartialPass
from qonnx_torch._quantize.calibration.runner import ModelRunner
from qonnx_torch._quantize.calibration.stored_plan import StoredPlan
from qonnx_torch._quantize.checkpoints import state


@dataclass(frozen=True)
class LayerSensitivity:
    # The module's name, as `rules` takes it.
    name: str
    # The SQNR at the outputs, in dB, with this module's layers alone quantized.
    decibels: float


@dataclass(frozen=True)
class Sensitivity:
    layers: tuple[LayerSensitivity, ...]

    def __str__(self) -> str:
        rows = [(layer.name, f"{layer.decibels:.1f}") for layer in self.layers]
        return as_table(("layer", "SQNR, dB"), rows)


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
    root = state.root_of(model)
    runner = ModelRunner(root, StoredPlan.read_from(root), Batches(batches, forward, verbose=False))
    alone = runner.plan.quantizers_by_scope()
    signal, noise = 0.0, dict.fromkeys(alone, 0.0)
    for batch in runner.data.all("Measuring"):
        expected = [y.float() for y in runner.run(batch, PartialPass(runner.stored)).values()]
        signal += sum(float(y.square().sum()) for y in expected)
        for path, active in alone.items():
            actual = runner.run(batch, IsolatedPass(runner.stored, active)).values()
            error = sum(
                float((a - b).square().sum()) for a, b in zip(actual, expected, strict=True)
            )
            noise[path] += math.inf if math.isnan(error) else error
    if not 0 < signal < math.inf:
        raise QonnxError(
            "Expected finite float outputs to compare, not all zero. If you pass `forward`, "
            "let it return them."
        )
    rows = [LayerSensitivity(path, _decibels(signal, noise[path])) for path in alone]
    return Sensitivity(tuple(sorted(rows, key=lambda row: row.decibels)))


def _decibels(signal: float, noise: float) -> float:
    return 10 * (math.log10(signal) - math.log10(noise)) if noise else math.inf
