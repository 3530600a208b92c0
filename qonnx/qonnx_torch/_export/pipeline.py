"""The way from a model to a checked graph: capture, translate, lower, check."""

import gc
import warnings
from collections import Counter
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes import PassError, common

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats import external_data
from qonnx_core.formats.record import Record
from qonnx_core.formats.scratch import spilled
from qonnx_core.lowering.pipeline import lower
from qonnx_core.memory import return_free_memory
from qonnx_core.parity.report import ParityReport
from qonnx_core.targets.target import Target
from qonnx_runtime.internal import judge_export
from qonnx_torch._export.capture.axes import requested_axes
from qonnx_torch._export.capture.reference import Reference, plain_settings
from qonnx_torch._export.record.tracing import trace
from qonnx_torch._export.settings import Settings
from qonnx_torch._export.summary import Summary
from qonnx_torch._export.translate.functions import function_body
from qonnx_torch._export.translate.naming import interface_names
from qonnx_torch._export.translate.translator import translate
from qonnx_torch._support.torch_internals import forget_the_trace


@dataclass(frozen=True)
class Draft:
    """A graph and what judges it, free of the captured program and its weights."""

    model: ir.Model
    target: Target
    example: Record
    resized: dict[str, Record]
    summary: Summary
    is_large: bool


def translate_and_lower(reference: Reference, settings: Settings) -> Draft:
    with plain_settings():
        inputs = interface_names("input_names", settings.input_names, reference.inputs.names)
        defaults = [f"{name}_output" if name in inputs else name for name in reference.outputs]
        outputs = interface_names("output_names", settings.output_names, defaults)
        if twice := [name for name, count in Counter(inputs + outputs).items() if count > 1]:
            raise QonnxError(f"Two inputs or outputs are named '{twice[0]}'. Rename one.")
        axes = requested_axes(reference.inputs, settings.dynamic_shapes)
        traced = trace(reference, axes, exact=settings.exact)
        if settings.strict and traced.findings.kept:
            places = "\n".join(f"  {kept}" for kept in traced.findings.kept)
            raise QonnxError(f"strict=True, but these quantizers cannot become QDQ:\n{places}")
        translated = translate(traced, settings.opset)
        lowered = lower(translated, inputs, outputs, settings.lowering, function_body)

    forget_the_trace()
    messages = list(reference.warnings)
    if not (lowered.manifest.activations or lowered.manifest.weights or traced.findings.kept):
        messages.append("The model has no quantizer, so the file is in float. See `quantize`.")
    for message in messages:
        warnings.warn(message, stacklevel=3)
    is_large = external_data.weight_bytes(lowered.model) > external_data.LARGE
    # Either way a fresh graph, whose nodes hold no notes that keep tensors alive.
    model = spilled(lowered.model) if is_large else ir.from_proto(ir.to_proto(lowered.model))
    summary = Summary(lowered, traced, reference, messages)
    return Draft(model, settings.target, traced.example, traced.resized, summary, is_large)


def check(draft: Draft) -> ParityReport:
    if draft.is_large:
        gc.collect()
        return_free_memory()
    _require_valid(draft.model)
    draft.target.require_rules(draft.model)
    records = {"on the example inputs": draft.example}
    records |= {f"at {size}": record for size, record in draft.resized.items()}
    reports = []
    for when, record in records.items():
        reports.append(judge_export(draft.model, record, draft.target, draft.is_large))
        if not reports[-1].ok:
            raise QonnxError(
                f"The file does not match PyTorch {when}, so it was not saved. The first row that "
                f"fails names the place.\n{reports[-1]}"
            )
    return reports[0]


def _require_valid(model: ir.Model) -> None:
    try:
        common.CheckerPass(full_check=True)(model.clone())
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, PassError) as error:
        raise QonnxError(
            f"The translated graph is not valid ONNX at opset {model.opset_imports['']}, so "
            f"nothing was saved ({brief(error)}). Use opset 21, or write the step that it names "
            "with other operators."
        ) from error
