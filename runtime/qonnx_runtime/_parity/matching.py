"""Tie a file that another tool wrote to a record, by its weights and by what it computes."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.record import Record, RecordedActivation, WeightCodes, as_rows, hash_rows
from qonnx_core.graph.edits import constant, first_input, is_op, operand, scalar
from qonnx_core.graph.layers import find_layers
from qonnx_core.parity.compare import changed_channels
from qonnx_core.parity.report import Cause, LayerParity, Verdict
from qonnx_core.scheme.grid import Grid
from qonnx_core.text import listed
from qonnx_runtime._parity.links import Link, Links
from qonnx_runtime._stock import run_exposing

# With less of the model's quantizers found, the rest of the check says too little.
_ENOUGH = 0.8
_ALIKE = 0.9
_SAMPLE = 2**14


@dataclass(frozen=True)
class Quantizer:
    """A Q on computed values, with one constant scale."""

    node: ir.Node
    scale: float
    zero_point: int


def find_quantizers(graph: ir.Graph) -> list[Quantizer]:
    data, found = {value for value in graph.inputs if not value.is_initializer()}, []
    for node in graph:
        if not data.intersection(node.inputs):
            continue
        data.update(node.outputs)
        if is_op(node, "QuantizeLinear") and first_input(node) in data:
            zero = 0 if operand(node, 2) is None else scalar(node.inputs[2])
            if (scale := scalar(node.inputs[1])) and isinstance(zero, int):
                found.append(Quantizer(node, scale, zero))
    return found


def by_values(model: ir.Model, record: Record, inputs: dict[str, np.ndarray]) -> Links:
    quantizers = find_quantizers(model.graph)
    layers = [
        layer for layer in find_layers(model.graph) if layer.rows is not None and layer.weight
    ]
    weights = list(dict.fromkeys(layer.weight.outputs[0] for layer in layers if layer.weight))
    arrays = run_exposing(model, inputs, [*(q.node.outputs[0] for q in quantizers), *weights])

    links, free = Links(), list(quantizers)
    for name, recorded in record.activations.items():
        if (
            recorded.grid is not None
            and recorded.grid.axis is None
            and recorded.grid.zero_codes is not None
        ):
            scores = [
                _likeness(recorded, recorded.grid, q, arrays[q.node.outputs[0]]) for q in free
            ]
            # A later quantizer on the same values must not win by a hair.
            near = [i for i, s in enumerate(scores) if s >= max(_ALIKE, max(scores) - 0.01)]
            if near:
                links.activations[name] = _link(recorded.grid, free.pop(near[0]))
    for name, expected in record.weights.items():
        rows = {value: _weight_row(name, arrays[value], expected) for value in weights}
        ranked = [(row.differing or 0, value, row) for value, row in rows.items() if row]
        # Without one channel in common, it may as well have a BatchNorm folded in.
        if ranked and (best := min(ranked, key=lambda each: each[0]))[0] < 1:
            links.weights.append(best[1:])

    names = [name for name, each in record.activations.items() if not each.is_ranking]
    found, total = len(links.activations) + len(links.weights), len(names) + len(record.weights)
    links.is_complete = len(links.activations) == len(record.activations)
    if found < _ENOUGH * total:
        finding = (
            f"only {found} of the model's {total} quantizers were found in the file; check one "
            "that export_quantized wrote, as it wrote it"
        )
        links.findings.append((Verdict.INCONCLUSIVE, finding))
    elif found < total:
        seen = {*links.activations, *(row.name for _, row in links.weights)}
        missing = [name for name in (*names, *record.weights) if name not in seen]
        links.warnings.append(f"{listed(missing)} could not be found in the file.")
    return links


def _level_scale(quantizer: Quantizer) -> float:
    """That of its DQ, which need not be its own."""
    nodes = list(quantizer.node.outputs[0].consumers())
    for node in nodes:
        if is_op(node, "DequantizeLinear") and (scale := constant(node.inputs[1])) is not None:
            return float(scale.flat[0])
        nodes += node.outputs[0].consumers() if is_op(node, "Clip", "Cast") else ()
    return quantizer.scale


def _link(grid: Grid, quantizer: Quantizer) -> Link:
    assert grid.zero_codes is not None
    is_same = bool(np.isclose(_level_scale(quantizer), grid.level_scale, 1e-6, 0))
    shift = quantizer.zero_point - round(float(grid.zero_codes))
    return Link(quantizer.node.outputs[0], is_same, shift, is_wider=True)


def _likeness(
    recorded: RecordedActivation, grid: Grid, quantizer: Quantizer, codes: np.ndarray
) -> float:
    """1 less the squared difference over the variance, and a little more for the same scale."""
    if codes.shape != recorded.codes.shape or not codes.size:
        return 0.0
    picks = slice(None, None, 1 + 2 * (codes.size // (2 * _SAMPLE)))
    expected, (low, high) = (
        grid.levels(recorded.codes.ravel()[picks]),
        grid.levels(np.array([0, grid.max_code])),
    )
    actual = (codes.ravel()[picks].astype(float) - quantizer.zero_point) * _level_scale(quantizer)
    error = np.mean((actual.clip(low, high) - expected) ** 2) / max(expected.var(), 1e-30)
    return float(1 - error) + 0.02 * _link(grid, quantizer).has_same_grid


def _weight_row(name: str, values: np.ndarray, expected: WeightCodes) -> LayerParity | None:
    row, grid, rows = LayerParity(name, "weight", Verdict.PASS), expected.grid, []
    if grid is None:
        return None
    for array in (values, values.T)[: 1 + (values.ndim == 2)]:
        if array.shape != expected.shape:
            continue
        scale, offset = (grid.spread(a, array.shape) for a in (grid.level_scale, grid.level_offset))
        steps = (array - offset) / scale - grid.qmin
        codes, axis = np.rint(steps), grid.axis or 0
        differs = hash_rows(as_rows(codes, axis)) != expected.row_hashes[axis]
        if differs.any():
            rows.append(changed_channels(row, differs))
        elif np.abs(steps - codes).max() > 1e-6 * grid.max_code + 1e-4:
            rows.append(row.failed(Cause.SCALE))
        else:
            rows.append(replace(row, differing=0.0, max_steps=0))
    return min(rows, key=lambda each: each.differing or 0, default=None)
