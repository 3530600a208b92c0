"""Judge one file against records of what PyTorch computed.

Only a difference between the two is a verdict. Whatever keeps the check from running is an error.
"""

from collections.abc import Iterable
from dataclasses import replace

from qonnx_core.errors import MALFORMED, QonnxError, brief
from qonnx_core.formats.loading import ModelSource, load_model, require_source
from qonnx_core.formats.manifest import Manifest
from qonnx_core.formats.record import Record
from qonnx_core.graph.interface import describe_inputs
from qonnx_core.graph.randomness import seed_random_nodes
from qonnx_core.parity.report import Mismatch, ParityReport, Verdict, merged
from qonnx_core.targets.qonnx_reading import as_standard
from qonnx_core.targets.registry import target_of_file
from qonnx_runtime._backends.cuda.provider import require_device
from qonnx_runtime._parity.checker import Checker, Linker
from qonnx_runtime._parity.on_target import TargetCheck
from qonnx_runtime._parity.runners import Arrays, Runners
from qonnx_runtime._session.inputs import bind
from qonnx_runtime._stock import RunFailure

ON_THE_CPU = Runners()


class Judge:
    """Call it on each record. The sessions that the first one opens serve all the others."""

    def __init__(
        self, source: ModelSource, runners: Runners = ON_THE_CPU, link: Linker | None = None
    ) -> None:
        require_device(runners.device)
        self._stored = stored = require_source(load_model(source))
        model = as_standard(stored)
        self._declared, self._manifest = describe_inputs(model), Manifest.read(model)
        self._model = model
        if self._manifest is not None:
            runners = replace(runners, target=target_of_file(self._manifest.target))
            self._model = runners.target.as_simulated(model)
            for name in model.graph.initializers.keys() - self._model.graph.initializers.keys():
                self._manifest.digests.pop(name, None)
        if seed_random_nodes(self._model):
            runners = replace(runners, keeps_sessions=False)
        self._runners, self._link = runners, link
        self._checker: Checker | None = None
        is_foreign = not runners.target.is_checked_on_its_own_kernels
        self._on_target = TargetCheck(stored, runners.target) if is_foreign else None

    def __call__(self, record: Record) -> ParityReport:
        inputs = bind(self._declared, record.inputs, {})
        try:
            self._checker = self._checker or Checker(
                self._model, self._manifest, record, inputs, self._link, self._runners
            )
            return self._also_on_target(self._checker.check(record, inputs), inputs)
        except Mismatch as error:
            return ParityReport((), ((Verdict.FAIL, str(error)),))
        except RunFailure as error:
            raise QonnxError(
                f"The file runs, but a graph that the check made of it does not, so there is no "
                f"verdict. Please report this fault of ours. {error}"
            ) from error
        except MALFORMED as error:
            raise QonnxError(
                f"The check failed, so there is no verdict ({brief(error)}). If the file or the "
                "reference was edited, export again. Otherwise please report this fault of ours."
            ) from error

    def _also_on_target(self, report: ParityReport, inputs: Arrays) -> ParityReport:
        if self._on_target is None:
            return report
        faults = [(Verdict.FAIL, text) for text in [self._on_target.fault(inputs)] if text]
        return replace(report, findings=(*report.findings, *faults), on_target=self._on_target.note)

    def broken_rules(self) -> list[tuple[Verdict, str]]:
        """Those of a target whose own kernels the check cannot run."""
        target = self._runners.target
        if target.is_checked_on_its_own_kernels:
            return []
        broken = target.violations_in_file(self._stored)[:5]
        return [(Verdict.FAIL, f"{target.name} cannot run {node}: {why}") for node, why in broken]


def judge(source: ModelSource, record: Record, runners: Runners = ON_THE_CPU) -> ParityReport:
    """Compare the file with the record, in a plain onnxruntime session and in `Session`."""
    return judge_all(source, [record], runners)


def judge_all(
    source: ModelSource, records: Iterable[Record], runners: Runners, link: Linker | None = None
) -> ParityReport:
    """One report on all the records, of which one is in memory at a time."""
    verdict_on, report = Judge(source, runners, link), None
    for count, record in enumerate(records):
        latest = verdict_on(record)
        if not latest.layers:
            return latest
        report = latest if report is None else merged(report, count, latest)
        del record
    if report is None:
        raise QonnxError("There are no batches to check. Pass at least one.")
    return replace(report, findings=(*report.findings, *verdict_on.broken_rules()))
