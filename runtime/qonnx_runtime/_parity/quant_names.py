"""Tie the Quant nodes of a QONNX file to the quantizers of a record."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from qonnx_core.formats.manifest import ActivationEntry, Manifest, WeightEntry
from qonnx_core.formats.record import Record
from qonnx_core.parity.report import Mismatch
from qonnx_core.scheme.grid import Grid

Entry = TypeVar("Entry", ActivationEntry, WeightEntry)


def in_terms_of(record: Record, manifest: Manifest) -> Manifest:
    """Our nodes have their quantizers' names. Another exporter's go by their order.

    A node has one scale for both ways, so a part of a grid can stand beside it. The codes that
    follow from it then show a wrong number.
    """
    activations = {name: each.grid for name, each in record.activations.items() if each.grid}
    weights = {n: each.grid for n, each in record.weights.items() if each.grid and each.shape[1:]}
    return replace(
        manifest,
        activations=_matched(manifest.activations, activations),
        weights=_matched(manifest.weights, weights),
    )


def _matched(entries: Sequence[Entry], grids: Mapping[str, Grid]) -> list[Entry]:
    names = {entry.name: entry.name for entry in entries if entry.name in grids}
    for entry in (entry for entry in entries if entry.name not in names and entry.grid):
        assert entry.grid is not None
        free = [n for n in grids if n not in names.values() and _is_alike(entry.grid, grids[n])]
        if not free:
            raise Mismatch(
                f"the model has no quantizer like {entry.name}; the file is another model's"
            )
        names[entry.name] = free[0]
    return [replace(e, name=names[e.name], grid=grids[names[e.name]]) for e in entries if e.grid]


def _is_alike(own: Grid, other: Grid) -> bool:
    """Of a weight with many scales, the metadata keeps only the count of codes."""
    if own.digest or own.level_scale.shape != other.level_scale.shape:
        return own.max_code == other.max_code
    return own.max_code == other.max_code and np.allclose(own.level_scale, other.level_scale, 1e-5)
