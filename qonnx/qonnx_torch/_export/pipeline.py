"""A whole export: capture, recognize, record, translate, lower, check."""

import gc
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from qonnx_core.formats import external_data
from qonnx_core.formats.record import Record
from qonnx_core.formats.scratch import spilled
from qonnx_core.lowering.float_twin import float_twin
from qonnx_core.lowering.pipeline import lower
from qonnx_core.memory import return_free_memory
from qonnx_core.parity.report import ParityReport
from qonnx_core.targets.target import Target
from qonnx_runtime.internal import export_judge, measure_gains
from qonnx_torch._export.capture.axes import Axis, with_axes_that_vary
from qonnx_torch._export.capture.program import Capture, capture_example
from qonnx_torch._export.capture.reference import Exportable, Reference, plain_settings
from qonnx_torch._export.capture.steps import Part
from qonnx_torch._export.check import limits_of_the_file, require_parity, require_valid
from qonnx_torch._export.progress import SILENT, Progress
from qonnx_torch._export.recognize.api import recognize
from qonnx_torch._export.recognize.findings import Findings
from qonnx_torch._export.record.recorder import record_example
from qonnx_torch._export.record.selections import try_selections
from qonnx_torch._export.record.sizes import SizeReport, try_sizes
from qonnx_torch._export.settings import Settings
from qonnx_torch._export.summary import Summary
from qonnx_torch._export.translate.functions import function_body
from qonnx_torch._export.translate.guards import enforce
from qonnx_torch._export.translate.naming import name_interface
from qonnx_torch._export.translate.translator import plan_decompositions, translate
from qonnx_torch._support.conventions import IS_ROOT
from qonnx_torch._support.copying import borrowed_weights
from qonnx_torch._support.exclusive import one_thread_at_a_time

T = TypeVar("T")

# Timing holds a few copies of the float weights in memory.
_MOST_TIMED_BYTES = 400e6


@dataclass(frozen=True)
class Draft:
    """A graph and what judges it, free of the captured program and its weights."""

    model: ir.Model
    target: Target
    axes: list[Axis]
    example: Record
    sizes: SizeReport
    summary: Summary
    is_large: bool
    # For a model from `quantize`, the same graph without quantizers.
    in_float: ir.Model | None


def trace(
    reference: Reference, axes: list[Axis], exact: bool, progress: Progress = SILENT
) -> tuple[Capture, Findings, Record]:
    """The stages that `validate_parity` needs too."""
    progress("capturing the model")
    captured = capture_example(reference, axes)
    reference.share_weights(captured.constants.values())
    progress("recognizing quantizers")
    findings = recognize(captured, exact)
    return captured, findings, record_example(reference, captured, findings, axes)


def best_attempt(
    reference: Reference, attempt: Callable[[list[Axis]], T], axes: list[Axis]
) -> tuple[T, list[str]]:
    """Try each way that the frontends know, and give up axes last. Return a note for each."""
    return reference.frontends.best_attempt(
        lambda: with_axes_that_vary(attempt, deepcopy(axes), reference.inputs.names),
        fixed_sizes=lambda result: len(result[1]),
    )


def draft_of(
    model: Exportable,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    part: Part | None,
    settings: Settings,
    progress: Progress,
) -> Draft:
    with one_thread_at_a_time(), borrowed_weights(model) as copies:
        with plain_settings():
            reference = Reference(model, args, kwargs, copies, part)
        draft = translate_and_lower(reference, settings, progress)
        del reference
    return draft


def translate_and_lower(
    reference: Reference, settings: Settings, progress: Progress = SILENT
) -> Draft:
    inputs, outputs = name_interface(reference, settings.input_names, settings.output_names)

    def attempt(axes: list[Axis]) -> Draft:
        captured, findings, example = trace(reference, axes, settings.exact, progress)
        settings.require_recognized(findings.kept)
        progress("recording at other sizes")
        plan_decompositions(captured, settings.opset)
        try_selections(reference, captured)
        sizes = try_sizes(reference, captured, findings, axes)
        progress("translating to ONNX")
        translated = translate(captured, findings, axes, settings.opset)
        progress("lowering to QDQ")
        in_float = float_twin(translated) if _is_timed(reference, settings) else None
        lowered = lower(translated, inputs, outputs, settings.lowering, function_body)
        enforce(lowered.model, axes, sizes.limits)

        is_large = external_data.weight_bytes(lowered.model) > external_data.LARGE
        # Either way a fresh graph, whose nodes hold no notes that keep tensors alive.
        model = spilled(lowered.model) if is_large else ir.from_proto(ir.to_proto(lowered.model))
        summary = Summary(lowered, findings, sizes, reference)
        return Draft(model, settings.target, axes, example, sizes, summary, is_large, in_float)

    with plain_settings():
        wanted = settings.allowed_axes(reference.axes(settings.dynamic_shapes))
        draft, fixed = best_attempt(reference, attempt, wanted)
    draft.summary.notes += fixed
    draft.summary.issue_warnings()
    return draft


def _is_timed(reference: Reference, settings: Settings) -> bool:
    is_small = sum(each.nbytes for each in reference.model.parameters()) <= _MOST_TIMED_BYTES
    is_ours = IS_ROOT in vars(reference.model)
    return is_ours and is_small and settings.target.is_checked_on_its_own_kernels


def check(draft: Draft, progress: Progress = SILENT, files: tuple[Path, ...] = ()) -> ParityReport:
    """`files` are those that the report will be about."""
    progress("checking the file against PyTorch")
    model, target, is_large = draft.model, draft.target, draft.is_large
    if is_large:
        gc.collect()
        return_free_memory()
    require_valid(model)
    target.require_rules(model)
    records = {"on the example inputs": draft.example}
    records |= {f"at {size}": record for size, record in draft.sizes.resized.items()}
    judge = export_judge(model, target, is_large)
    report = require_parity(judge, records)
    limits = limits_of_the_file(model, judge, draft.sizes.witnesses)
    enforce(model, draft.axes, limits)
    draft.summary.add_limits(limits)
    draft.summary.add_parity(report)
    if draft.in_float is not None:
        progress("timing the file against float")
        draft.summary.add_gains(measure_gains(draft.in_float, model, draft.example.inputs))
    draft.summary.issue_warnings()
    return replace(report, _files=files)
