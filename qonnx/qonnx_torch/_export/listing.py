"""One line for each quantizer that the user wrote: where it is, and what it became."""

from collections.abc import Sequence

from qonnx_core.lowering.pipeline import Lowered
from qonnx_core.lowering.placeholders import ActivationPlaceholder
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.term import LEVEL, X


def list_quantizers(lowered: Lowered, declared: Sequence[str]) -> list[str]:
    rows = [
        (
            placeholder.name,
            "declared" if placeholder.name in declared else placeholder.line,
            _activation(placeholder),
        )
        for placeholder in lowered.activations
        if placeholder.arithmetic is not None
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
    encoded = {entry.name for entry in lowered.manifest.encoded}
    in_float = f", stored as float32 since {lowered.manifest.target} cannot decode it"
    rows += [
        (
            each.name,
            each.line,
            f"weight, {each.description}{'' if each.name in encoded else in_float}",
        )
        for each in lowered.encoded_weights
    ]
    rows += [
        (q.name, q.line, f"Q/DQ, {q.grid.element.name}") for q in lowered.float8 if q.grid.element
    ]
    return [f"{name}{f' ({line})' if line else ''}: {text}" for name, line, text in rows]


def _activation(placeholder: ActivationPlaceholder) -> str:
    own = placeholder.arithmetic
    assert own is not None
    parts = ["PACT" if placeholder.is_pact else "Q/DQ", _grid(placeholder.grid)]
    if placeholder.is_fused:
        parts.append("fused")
    has_tail = placeholder.keeps_bits and own.tail not in (None, LEVEL)
    if has_tail or (own.head is not X and not placeholder.is_fused):
        parts.append("amid its own arithmetic")
    return ", ".join(parts)


def _grid(grid: Grid) -> str:
    return f"{grid.max_code + 1} levels" + ("" if grid.axis is None else " for each channel")
