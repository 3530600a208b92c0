"""Run the checks of the parity contract on one file."""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import MALFORMED, QonnxError, brief
from qonnx_core.formats.loading import ModelSource, load_model, require_source
from qonnx_core.formats.manifest import Manifest
from qonnx_core.formats.record import Record
from qonnx_core.graph.functions import inline_functions
from qonnx_core.graph.interface import describe_inputs
from qonnx_core.graph.layers import layer_before
from qonnx_core.parity.compare import compare_codes, compare_output, largest_error
from qonnx_core.parity.report import Cause, LayerParity, ParityReport, Verdict, merged
from qonnx_core.targets.registry import DEFAULT, TARGETS
from qonnx_core.targets.saturation import saturation_warnings
from qonnx_runtime._backends.cpu.signed_weights import cpu_saturates
from qonnx_runtime._backends.cuda.provider import require_device
from qonnx_runtime._parity.cuts import CutGraph, bias_slack
from qonnx_runtime._parity.links import Links, by_manifest
from qonnx_runtime._parity.matching import by_values
from qonnx_runtime._parity.risks import training_findings
from qonnx_runtime._parity.runners import Arrays, Runner, Runners
from qonnx_runtime._session.inputs import bind
from qonnx_runtime._stock import run_exposing

ON_THE_CPU = Runners()
Rows = list[tuple[ir.Value, LayerParity]]
Linker = Callable[[ir.Model, Record], Links]


def judge(source: ModelSource, record: Record, runners: Runners = ON_THE_CPU) -> ParityReport:
    """Compare the file with the record, in a plain onnxruntime session and in `Session`."""
    return judge_all(source, [record], runners)


def judge_all(
    source: ModelSource, records: Iterable[Record], runners: Runners, link: Linker | None = None
) -> ParityReport:
    """The same on each record in turn, with one in memory at a time."""
    require_device(runners.device)
    model, report, checker = require_source(load_model(source)), None, None
    declared, manifest = describe_inputs(model), Manifest.read(model)
    if manifest is not None:
        runners = replace(runners, target=TARGETS.get(manifest.target, DEFAULT))
    for count, record in enumerate(records):
        inputs = bind(declared, record.inputs, {})
        try:
            checker = checker or _Checker(model, manifest, record, inputs, link, runners)
            latest = checker.check(record, inputs)
        except QonnxError as error:
            return ParityReport((), ((Verdict.FAIL, str(error)),))
        except MALFORMED as error:
            raise QonnxError(
                f"The file, its metadata and the reference do not fit together ({brief(error)}). "
                "Export them again."
            ) from error
        report = latest if report is None else merged(report, count, latest)
        del record
    if report is None:
        raise QonnxError("There are no batches to check. Pass at least one.")
    return report


class _Checker:
    def __init__(
        self,
        model: ir.Model,
        manifest: Manifest | None,
        record: Record,
        inputs: Arrays,
        link: Linker | None,
        runners: Runners,
    ) -> None:
        whole = model.clone()
        self._model, self._plain = model, runners.judged(whole)
        self._ours = runners.ours(whole) if runners.judges_plain_onnxruntime else None
        inline_functions(model)
        if len(model.graph.outputs) != len(record.outputs):
            raise QonnxError(
                f"the file has {len(model.graph.outputs)} outputs, and the model "
                f"{len(record.outputs)}"
            )
        own = link(model, record) if link else manifest and by_manifest(model, manifest, record)
        self._links = links = own or by_values(model, record, inputs)
        if failures := [text for verdict, text in links.findings if verdict is Verdict.FAIL]:
            raise QonnxError(failures[0])
        self._tensors = {name: each.codes for name, each in links.activations.items()}
        self._cut = CutGraph(model, self._tensors, inputs, runners)
        self._order = _execution_order(model.graph)
        self._findings = (*links.findings, *training_findings(model.graph))
        risks, target = saturation_warnings(model.graph), runners.target
        self._warnings = (*links.warnings, *target.saturation_warnings(model.graph))
        if not target.is_optimized_by_onnxruntime():
            self._warnings += (f"The file ran node by node in onnxruntime, not in {target.name}.",)
        if risks and cpu_saturates():
            # There Session is right to differ.
            self._ours = None

    def check(self, record: Record, inputs: Arrays) -> ParityReport:
        free, links = self._cut.free_running_codes(inputs), self._links
        if wrong := [
            name for name in free if free[name].shape != record.activations[name].codes.shape
        ]:
            return ParityReport(
                tuple(compare_codes(n, free[n], record.activations[n], 0) for n in wrong)
            )
        rows = self._rows(self._cut.optimized, record, inputs)
        if not all(row.ok for _, row in rows):
            unfused = self._rows(self._cut.unoptimized, record, inputs)
            rows = [
                (v, _diagnosed(v, a, b.ok)) for (v, a), (_, b) in zip(rows, unfused, strict=True)
            ]
        rows = [
            (value, self._with_static_faults(value, row)) for value, row in rows + links.weights
        ]

        plain = list(self._plain(inputs).values())
        findings = self._findings
        for cause, name in self._faults_of_the_whole(inputs, plain):
            if name is None:
                findings += ((Verdict.FAIL, f"{cause}, in a place that was not found"),)
            rows = [
                (v, row.failed(cause) if row.name == name and row.ok else row) for v, row in rows
            ]
        layers = tuple(row for _, row in sorted(rows, key=lambda pair: self._order.get(pair[0], 0)))
        return ParityReport(layers, findings, largest_error(plain, record.outputs), self._warnings)

    def _rows(self, runner: Runner, record: Record, inputs: Arrays) -> Rows:
        links, rows = self._links.activations, []
        fed = {name: link.to_file(record.activations[name].codes) for name, link in links.items()}
        codes, results = self._cut.run(runner, inputs, fed)
        for name, link in links.items():
            recorded = record.activations[name]
            slack = 0.0 if recorded.grid is None else bias_slack(link.codes, recorded.grid.scale)
            rows.append(
                (
                    link.codes,
                    compare_codes(name, link.to_record(codes[name], recorded), recorded, slack),
                )
            )
        for value, *pair in zip(self._model.graph.outputs, results, record.outputs, strict=True):
            rows.append((value, compare_output(str(value.name), *pair)))
        return rows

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
        if all(np.array_equal(array, array) for array in plain):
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


def _diagnosed(value: ir.Value, row: LayerParity, is_right_unfused: bool) -> LayerParity:
    if row.cause is not Cause.UNEXPLAINED:
        return row
    layer = layer_before(value)
    if layer is not None and layer.bias_overflows():
        return row.failed(Cause.BIAS_OVERFLOW, f"in {layer.name}")
    is_integer = layer is not None and layer.node.op_type not in ("Conv", "Gemm", "MatMul")
    if layer and (is_right_unfused or is_integer) and layer.could_saturate() and cpu_saturates():
        return row.failed(Cause.SATURATION, f"in {layer.name}")
    return row.failed(Cause.OPTIMIZER) if is_right_unfused else row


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
