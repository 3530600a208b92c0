"""Each layer's bits, bytes and bit operations: as data, as a table and as a page."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.manifest import Manifest
from qonnx_core.graph.edits import first_input
from qonnx_core.graph.layers import Layer
from qonnx_core.parity.page import escape, histogram_outline, page_of, table_of
from qonnx_core.text import as_table
from qonnx_runtime._cli.footprint import Footprints, weight_of
from qonnx_runtime._stock import run_exposing

Row = dict[str, Any]
_TITLES = "layer", "input bits", "weight bits", "bytes", "bit operations", "SQNR, dB", "weights"
_SHADES = " .:-=+*#"


def layer_costs(
    model: ir.Model,
    layers: Sequence[Layer],
    manifest: Manifest | None,
    feeds: Mapping[str, np.ndarray] | None,
) -> list[Row]:
    """Operations are counted for `feeds`, and not inside a loop or a branch."""
    footprints, rows = Footprints(manifest), []
    nodes = [layer.node for layer in layers if layer.node.graph is model.graph]
    counts = _multiply_adds(model, nodes, feeds) if feeds is not None and nodes else {}
    for layer in layers:
        own, count = footprints.of(layer), counts.get(layer.node)
        operations = None if count is None else count * own.input_bits * own.weight_bits
        rows.append(
            dataclasses.asdict(own) | {"multiply_adds": count, "bit_operations": operations}
        )
    return rows


def _multiply_adds(
    model: ir.Model, nodes: Sequence[ir.Node], feeds: Mapping[str, np.ndarray]
) -> dict[ir.Node, int]:
    ends = [x for node in nodes for x in (first_input(node), weight_of(node), node.outputs[0])]
    probes = {x: ir.node("Shape", [x]) for x in ends}
    for index, probe in enumerate(probes.values()):
        probe.outputs[0].name = f"qonnx_shape_{index}"
    model.graph.extend(probes.values())
    try:
        shapes = run_exposing(model, feeds, [probe.outputs[0] for probe in probes.values()])
    finally:
        model.graph.remove(probes.values(), safe=True)
    counts = {}
    for index, node in enumerate(nodes):
        x, weight, y = (shapes[probes[v].outputs[0]].tolist() for v in ends[3 * index :][:3])
        if "Conv" in node.op_type:
            counts[node] = math.prod(x if "Transpose" in node.op_type else y) * math.prod(
                weight[1:]
            )
        else:
            counts[node] = math.prod(y) * x[0 if node.attributes.get_int("transA") else -1]
    return counts


def totals(rows: Sequence[Row]) -> str:
    size, work = (sum(row[key] or 0 for row in rows) for key in ("weight_bytes", "bit_operations"))
    operations = f", and a run takes {_short(work)} bit operations" if work else ""
    return f"The layers read {size:,} bytes of weights{operations}."


def as_text(rows: Sequence[Row]) -> str:
    cells = [(*_cells(row), _shades(row["histogram"])) for row in rows]
    kept = [place for place in range(len(_TITLES)) if any(row[place] for row in cells)]
    table = as_table([_TITLES[place] for place in kept], ([row[i] for i in kept] for row in cells))
    return f"{totals(rows)}\n{table}"


def as_page(name: str, rows: Sequence[Row]) -> str:
    cells = ([*map(escape, _cells(row)), _picture(row["histogram"])] for row in rows)
    body = f"<h2>{escape(name)}</h2><p>{totals(rows)}</p>{table_of(_TITLES, cells)}"
    return page_of(name, body)


def _cells(row: Row) -> tuple[str, ...]:
    return (
        *(str(row[key]) for key in ("name", "input_bits", "weight_bits")),
        f"{row['weight_bytes']:,}",
        "" if row["bit_operations"] is None else _short(row["bit_operations"]),
        "" if row.get("decibels") is None else f"{row['decibels']:.1f}",
    )


def _short(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {' kMGT'[power]}".strip()


def _shades(shares: Sequence[float]) -> str:
    if not any(shares):
        return ""
    levels = (math.ceil((len(_SHADES) - 1) * (share / max(shares))) for share in shares)
    return f"[{''.join(_SHADES[level] for level in levels)}]"


def _picture(shares: Sequence[float]) -> str:
    outline = histogram_outline(shares) if any(shares) else ""
    return (
        outline
        and f'<svg width="200" height="34" role="img" aria-label="Histogram">{outline}</svg>'
    )
