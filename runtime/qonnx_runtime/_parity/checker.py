"""The checks of the parity contract on one file, with the sessions that they need."""

import bisect
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.manifest import Manifest
from qonnx_core.formats.record import Record
from qonnx_core.graph.functions import inline_functions
from qonnx_core.parity.compare import compare_codes, compare_output, largest_error
from qonnx_core.parity.report import Cause, LayerParity, Mismatch, ParityReport, Verdict
from qonnx_core.targets.saturation import saturation_warnings
from qonnx_runtime._backends.cpu.signed_weights import cpu_hazards
from qonnx_runtime._parity.block_inputs import OTHER_ROUNDING, expose_block_codes, rounds_otherwise
from qonnx_runtime._parity.consequences import Rows, with_consequences
from qonnx_runtime._parity.cuts import CutGraph
from qonnx_runtime._parity.layer_rows import LayerRows
from qonnx_runtime._parity.links import Links, by_manifest
from qonnx_runtime._parity.matching import by_values
from qonnx_runtime._parity.risks import training_findings
from qonnx_runtime._parity.runners import Arrays, Runners
from qonnx_runtime._stock import RunFailure, run_exposing

Linker = Callable[[ir.Model, Record], Links]


class Checker:
    def __init__(
        self,
        whole: ir.Model,
        manifest: Manifest | None,
        record: Record,
        inputs: Arrays,
        link: Linker | None,
        runners: Runners,
    ) -> None:
        if len(whole.graph.outputs) != len(record.outputs):
            counts = len(whole.graph.outputs), len(record.outputs)
            raise Mismatch("the file has {} outputs, and the model {}".format(*counts))
        is_spelled_out = manifest is not None and rounds_otherwise(whole)
        if manifest and is_spelled_out:
            expose_block_codes(whole := whole.clone(), manifest, in_float=True)
        self._plain = runners.judged(whole)
        self._latest: tuple[Arrays, list[np.ndarray]] | None = None
        self._outputs_on(inputs)
        self._model = model = whole.clone()
        inline_functions(model)
        if manifest:
            expose_block_codes(model, manifest)
        own = link(model, record) if link else manifest and by_manifest(model, manifest, record)
        self._links = links = own or by_values(model, record, inputs)
        self._tensors = {name: each.codes for name, each in links.activations.items()}
        self._cut = CutGraph(model, self._tensors, inputs, runners)
        self._order = _execution_order(model.graph)
        self._findings = (*links.findings, *training_findings(model.graph))
        self._warnings = (*links.warnings, *runners.target.saturation_warnings(model.graph))
        self._warnings += (OTHER_ROUNDING,) * is_spelled_out
        # Where plain onnxruntime saturates, Session is right to differ.
        saturates = saturation_warnings(model.graph, cpu_hazards())
        is_compared = runners.judges_plain_onnxruntime and not saturates
        self._ours = runners.ours(whole) if is_compared else None

    def check(self, record: Record, inputs: Arrays) -> ParityReport:
        plain, links = self._outputs_on(inputs), self._links
        try:
            rows = LayerRows(self._model.graph, self._cut, links, record, inputs).judged()
        except RunFailure:
            # The file cannot take codes of other shapes than its own.
            free = self._cut.free_running_codes(inputs)
            recorded = record.activations
            if not (wrong := [n for n in free if free[n].shape != recorded[n].codes.shape]):
                raise
            rows = [(self._tensors[n], compare_codes(n, free[n], recorded[n], 0)) for n in wrong]
            return ParityReport(with_consequences(self._in_order(rows), (), {}))
        rows = [
            (value, self._with_static_faults(value, row)) for value, row in rows + links.weights
        ]

        findings = self._findings
        for cause, name in self._faults_of_the_whole(inputs, plain):
            if name is None:
                findings += ((Verdict.FAIL, f"{cause}, in a place that was not found"),)
            rows = [
                (v, row.failed(cause) if row.name == name and row.ok else row) for v, row in rows
            ]
        layers = with_consequences(self._in_order(rows), set(self._tensors.values()), links.edited)
        warnings = (*self._warnings, *filter(None, (row.warning for row in layers)))
        return ParityReport(layers, findings, largest_error(plain, record.outputs), warnings)

    def _in_order(self, rows: Rows) -> Rows:
        return sorted(rows, key=lambda pair: self._order.get(pair[0], 0))

    def _outputs_on(self, inputs: Arrays) -> list[np.ndarray]:
        """Those of the file itself, running freely."""
        if self._latest is None or self._latest[0] is not inputs:
            try:
                self._latest = inputs, list(self._plain(inputs).values())
            except RunFailure as error:
                raise Mismatch(f"the file fails on inputs that the model takes: {error}") from error
        return self._latest[1]

    def _with_static_faults(self, value: ir.Value, row: LayerParity) -> LayerParity:
        links = self._links
        if row.cause in (Cause.SATURATION, Cause.BIAS_OVERFLOW, Cause.NAN):
            return row
        if edit := links.edits.get(row.name) or links.edits.get(value):
            return row.failed(*edit)
        if row.kind == "activation" and not links.activations[row.name].has_same_grid:
            return row.failed(Cause.SCALE)
        if row.cause is Cause.UNEXPLAINED and not links.is_complete:
            return replace(row, verdict=Verdict.INCONCLUSIVE)
        return row

    def _faults_of_the_whole(
        self, inputs: Arrays, plain: list[np.ndarray]
    ) -> list[tuple[Cause, str | None]]:
        """Check that the layers judged one by one are the ones that run in the whole file."""
        faults: list[tuple[Cause, str | None]] = []
        cut, free = self._cut, self._cut.free_running_codes(inputs)
        codes, outputs = cut.run(cut.optimized, inputs, free)
        if not any(map(_has_nan, plain)):
            if changed := _first_difference(codes, free):
                faults.append((Cause.OPTIMIZER, changed))
            elif not _agree(outputs, plain):
                faults.append((Cause.OPTIMIZER, self._first_rewritten(inputs, outputs)))
        whole = plain if self._ours is None else self._ours(inputs).values()
        if any(a.tobytes() != b.tobytes() for a, b in zip(whole, plain, strict=True)):
            ours, _ = cut.run(cut.on_our_kernels, inputs, free)
            faults.append((Cause.SESSION, _first_difference(ours, codes)))
        return faults

    def _first_rewritten(self, inputs: Arrays, expected: list[np.ndarray]) -> str | None:
        """The optimizer leaves a tensor alone once it is an output, so bisection finds it."""
        graph = self._model.graph
        names = [name for name, value in self._tensors.items() if value.graph is graph]
        names.sort(key=lambda name: -self._order[self._tensors[name]])

        def is_rewritten(count: int) -> bool:
            activations = [self._tensors[name] for name in names[: len(names) - count]]
            results = run_exposing(self._model, inputs, activations, optimized=True)
            return not _agree([results[value] for value in graph.outputs], expected)

        count = bisect.bisect_left(range(len(names) + 1), True, key=is_rewritten)
        return names[len(names) - count] if 0 < count <= len(names) else None


def _has_nan(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _first_difference(codes: Arrays, others: Arrays) -> str | None:
    return next((name for name in codes if not np.array_equal(codes[name], others[name])), None)


def _agree(outputs: list[np.ndarray], others: list[np.ndarray]) -> bool:
    return all(compare_output("", a, b).ok for a, b in zip(outputs, others, strict=True))


def _execution_order(graph: ir.Graph) -> dict[ir.Value, int]:
    order: dict[ir.Value, int] = {}
    for node in graph.all_nodes():
        for value in (*node.inputs, *node.outputs):
            if value is not None:
                order.setdefault(value, len(order))
    return order
