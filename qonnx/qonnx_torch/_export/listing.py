"""One line for each quantizer that the user wrote: where it is, and what it became."""

from collections.abc import Sequence

from qonnx_runtime._grid import Grid
from qonnx_torch._export.lower import Lowered
from qonnx_torch._export.marks import Activation
from qonnx_torch._recognize.term import LEVEL, X


def list_quantizers(lowered: Lowered, declared: Sequence[str]) -> list[str]:
    rows = [
        (mark.name, "declared" if mark.name in declared else mark.line, _activation(mark))
        for mark in lowered.activations
        if mark.arithmetic is not None
    ]
    rows += [
        (call.name, call.line, call.function) for call in lowered.calls if call.line is not None
    ]
    constants = lowered.model.graph.initializers
    types = {entry.name: str(constants[entry.tensor].dtype) for entry in lowered.manifest.weights}
    rows += [
        (weight.name, weight.line, f"{types[weight.name].lower()} weight, {_grid(weight.grid)}")
        for weight in lowered.weights
        if weight.line is not None
    ]
    return [f"{name}{f' ({line})' if line else ''}: {text}" for name, line, text in rows]


def _activation(mark: Activation) -> str:
    own = mark.arithmetic
    assert own is not None
    parts = ["PACT" if mark.is_pact else "Q/DQ", _grid(mark.grid)]
    if mark.is_fused:
        parts.append("fused")
    has_tail = mark.keeps_bits and own.tail not in (None, LEVEL)
    if has_tail or (own.head is not X and not mark.is_fused):
        parts.append("amid its own arithmetic")
    return ", ".join(parts)


def _grid(grid: Grid) -> str:
    return f"{grid.top + 1} levels" + ("" if grid.axis is None else " for each channel")
