"""Judge a lowered graph before it is saved."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import PassError, common

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats.record import Record
from qonnx_core.parity.report import ParityReport
from qonnx_runtime import Session
from qonnx_runtime.internal import Judge
from qonnx_torch._export.capture.axes import describe_sizes
from qonnx_torch._export.capture.program import quiet
from qonnx_torch._export.record.limits import Limit
from qonnx_torch._export.record.sizes import Witness

# A wrong translation moves outputs by more than this share of their range. Rounding seldom does.
_GROSS_ERROR = 0.05


def require_valid(model: ir.Model) -> None:
    try:
        common.CheckerPass(full_check=True)(model.clone())
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, PassError) as error:
        raise QonnxError(
            f"The translated graph is not valid ONNX at opset {model.opset_imports['']}, so "
            f"nothing was saved ({brief(error)}). Use opset 21, or write the step that it names "
            "with other operators."
        ) from error


def require_parity(judge: Judge, records: dict[str, Record]) -> ParityReport:
    """The report on the first record. Each is under a phrase for its inputs."""
    reports = []
    for when, record in records.items():
        reports.append(report := judge(record))
        if not report.ok and report.layers and all(row.ok for row in report.layers):
            problem = report.headline().removeprefix(f"{report.verdict}: ")
            raise QonnxError(f"The file fails its check {when}, so it was not saved. {problem}.")
        if not report.ok:
            raise QonnxError(
                f"The file does not match PyTorch {when}, so it was not saved. The first row that "
                f"fails names the place.\n{report}"
            )
    return reports[0]


def limits_of_the_file(model: ir.Model, judge: Judge, witnesses: Sequence[Witness]) -> list[Limit]:
    """The translation can depend on a condition although the captured graph does not."""
    limits: list[Limit] = []
    for witness, difference in list(_differences(model, witnesses)):
        if not all(limit.allows(witness.sizes) for limit in limits):
            continue
        if not judge(witness.record).ok:
            reason = f"at {describe_sizes(witness.sizes)}, its translation to ONNX {difference}."
            limits.append(Limit(witness.condition.holds, reason))
    return limits


def _differences(model: ir.Model, witnesses: Sequence[Witness]) -> Iterator[tuple[Witness, str]]:
    """One run for each, where parity takes five."""
    if not witnesses:
        return
    with quiet():
        session = Session(model.clone())
    for witness in witnesses:
        try:
            outputs = session.run(*witness.record.inputs)
        except QonnxError as error:
            yield witness, f"fails ({brief(error.__cause__ or error, 200)})"
            continue
        if not all(map(is_close, outputs, witness.record.outputs)):
            yield witness, "gives other results than PyTorch"


def is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f" or not expected.size:
        return np.array_equal(actual, expected)
    typical = np.quantile(np.abs(expected), 0.99, method="lower")
    return np.allclose(actual, expected, rtol=0, atol=_GROSS_ERROR * typical, equal_nan=True)
