"""Judge each tensor of a cut graph, with the layers before it fed PyTorch's own codes."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.record import Record
from qonnx_core.graph.layers import layer_before
from qonnx_core.parity.compare import compare_codes, compare_output, distances
from qonnx_core.parity.jitter import spread_of_one_step
from qonnx_core.parity.rankings import Ranking
from qonnx_core.parity.report import Cause, LayerParity, Verdict
from qonnx_runtime._backends.cpu.signed_weights import cpu_hazards
from qonnx_runtime._parity.consequences import Rows
from qonnx_runtime._parity.cuts import CutGraph, bias_slack
from qonnx_runtime._parity.links import Links
from qonnx_runtime._parity.noise import measure_spreads
from qonnx_runtime._parity.runners import Arrays, Runner


class LayerRows:
    """For one record. A tensor goes by its index: first the activations, and then the outputs."""

    def __init__(
        self, graph: ir.Graph, cut: CutGraph, links: Links, record: Record, inputs: Arrays
    ) -> None:
        self._cut, self._inputs = cut, inputs
        self._names, self._links = list(links.activations), list(links.activations.values())
        self._recorded = [record.activations[name] for name in self._names]
        self._values = [*(link.codes for link in self._links), *graph.outputs]
        self._expected = [*(recorded.codes for recorded in self._recorded), *record.outputs]
        self._fed = {
            name: link.to_file(recorded.codes)
            for name, link, recorded in zip(self._names, self._links, self._recorded, strict=True)
        }
        self._in_the_cut = [*map(cut.name_of, self._names), *cut.output_names]

    def judged(self) -> Rows:
        rows = self._rows(self._cut.optimized)
        if not all(row.ok for row in rows):
            unfused = self._rows(self._cut.unoptimized)
            rows = [
                _diagnosed(value, row, as_written.ok)
                for value, row, as_written in zip(self._values, rows, unfused, strict=True)
            ]
        return list(zip(self._values, rows, strict=True))

    def _rows(self, runner: Runner) -> list[LayerParity]:
        codes, outputs = self._cut.run(runner, self._inputs, self._fed)
        actual = [*codes.values(), *outputs]
        for index, (link, recorded) in enumerate(zip(self._links, self._recorded, strict=True)):
            actual[index] = link.to_record(actual[index], recorded)
        rows = [self._row(index, x, 0.0) for index, x in enumerate(actual)]
        for index, row in enumerate(rows[: len(self._names)]):
            if row.cause is Cause.UNEXPLAINED and (tie := self._tie_behind(index, actual[index])):
                rows[index] = replace(
                    row, verdict=Verdict.PASS, cause=Cause.RANKING, detail=tie, max_steps=None
                )
        suspects = [
            index
            for index, row in enumerate(rows)
            if row.cause is Cause.UNEXPLAINED and row.differing
            if index < len(self._names) or actual[index].dtype.kind == "f"
        ]
        self._allow_for_noise(suspects, rows, actual)
        return rows

    def _row(self, index: int, actual: np.ndarray, spread: np.ndarray | float) -> LayerParity:
        value = self._values[index]
        if index >= len(self._names):
            return compare_output(str(value.name), actual, self._expected[index], spread)
        recorded = self._recorded[index]
        slack = 0.0 if recorded.grid is None else bias_slack(value, recorded.grid.scale)
        return compare_codes(self._names[index], actual, recorded, slack, spread)

    def _tie_behind(self, index: int, actual: np.ndarray) -> str | None:
        """What excuses these indices, if they are those of a ranking."""
        if (ranking := Ranking.behind(self._values[index])) is None:
            return None
        operands = self._cut.operands_of(self._names[index], self._inputs, self._fed)
        is_tied = operands and ranking.are_tied(operands, actual, self._expected[index])
        return ranking.TIE if is_tied else None

    def _allow_for_noise(
        self, suspects: list[int], rows: list[LayerParity], actual: list[np.ndarray]
    ) -> None:
        if not suspects:
            return
        indices = {self._in_the_cut[index]: index for index in suspects}
        errors = {name: distances(actual[i], self._expected[i]) for name, i in indices.items()}
        run = self._cut.with_jitter(list(indices), self._inputs, self._fed)
        for name, measured in measure_spreads(run, errors):
            if not rows[index := indices[name]].ok:
                spread = spread_of_one_step(self._expected[index]) if measured is None else measured
                rows[index] = self._row(index, actual[index], spread)
            if all(rows[index].ok for index in suspects):
                return


def _diagnosed(value: ir.Value, row: LayerParity, is_right_unfused: bool) -> LayerParity:
    if row.cause is not Cause.UNEXPLAINED:
        return row
    layer = layer_before(value)
    if layer is not None and layer.bias_overflows():
        return row.failed(Cause.BIAS_OVERFLOW, f"in {layer.name}")
    is_integer = layer is not None and layer.node.op_type not in ("Conv", "Gemm", "MatMul")
    if layer and (is_right_unfused or is_integer) and layer.hazards(cpu_hazards()):
        return row.failed(Cause.SATURATION, f"in {layer.name}")
    return row.failed(Cause.OPTIMIZER) if is_right_unfused else row
