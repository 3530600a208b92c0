"""`export_quantized`: capture, translate, lower, check, save."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from qonnx_runtime import QonnxError
from qonnx_runtime._errors import brief
from qonnx_runtime._parity.engine import judge
from qonnx_runtime._parity.record import Record
from qonnx_runtime._parity.reference_file import to_bytes
from qonnx_runtime._parity.report import ParityReport
from qonnx_runtime._saving import check_destination, save
from qonnx_torch._capture.axes import requested_axes
from qonnx_torch._capture.reference import Exportable, Reference, plain_settings
from qonnx_torch._export.lower import lower
from qonnx_torch._export.naming import interface_names
from qonnx_torch._export.summary import summarize
from qonnx_torch._export.translate import translate
from qonnx_torch._record.tracing import trace


@dataclass(frozen=True)
class ExportResult:
    model: onnx.ModelProto = field(repr=False)
    path: Path | None
    parity: ParityReport = field(repr=False)
    summary: str = field(repr=False)

    def __str__(self) -> str:
        return self.summary


def export_quantized(
    model: Exportable,
    args: Any = None,
    f: str | os.PathLike[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    strict: bool = False,
    exact: bool = False,
    reference: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> ExportResult:
    """Export `model`, as it runs in eval mode, to standard QDQ ONNX.

    The file is checked against PyTorch before it is saved. On any failure, a `QonnxError` is
    raised, and neither the model nor an existing file has changed.

    Args:
        model: Any `torch.nn.Module`, or a `torch.export.ExportedProgram`.
        args: Example inputs, as a tuple. Typical data makes the check most telling. They may be
            left out if the model says what it takes, as one from `quantize` does.
        f: Where to save the file. If None, it is only returned.
        kwargs: Example inputs by keyword.
        dynamic_shapes: As for `torch.onnx.export`. By default the batch axis is dynamic where the
            model allows. `{}` fixes every size.
        input_names: Names for the file's first inputs. By default those in `forward`.
        output_names: Names for its first outputs.
        strict: Fail if a quantizer cannot become QDQ, instead of keeping it as float arithmetic.
        exact: Keep every bit of each quantizer's arithmetic. Layers then run in float.
        reference: Also save here what PyTorch computed on the example, for `qonnx verify`.
        verbose: Print the summary.

    Returns:
        `.model` (an `onnx.ModelProto`), `.path`, `.parity` (as from `validate_parity`) and
        `.summary`.
    """
    if isinstance(args, str | os.PathLike):
        raise QonnxError(f"Expected example inputs, but got a path. Pass it as f={args!r}.")
    path = None if f is None else check_destination(f)
    record_path = None if reference is None else check_destination(reference)
    if path and record_path and path.resolve() == record_path.resolve():
        raise QonnxError(f"The model and the reference would both be '{path}'. Rename one.")
    with plain_settings():
        source = Reference(model, args, kwargs)
    result, record = export_reference(
        source, path, dynamic_shapes, input_names, output_names, strict, exact
    )
    files = {} if path is None else {path: result.model.SerializeToString()}
    save(files if record_path is None else {**files, record_path: to_bytes(record)})
    if verbose:
        print(result.summary)
    return result


class Exported(NamedTuple):
    result: ExportResult
    example: Record


def export_reference(
    reference: Reference,
    path: Path | None = None,
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    strict: bool = False,
    exact: bool = False,
) -> Exported:
    """All but the saving."""
    with plain_settings():
        inputs = interface_names("input_names", input_names, reference.inputs.names)
        defaults = [f"{name}_output" if name in inputs else name for name in reference.outputs]
        outputs = interface_names("output_names", output_names, defaults)
        if twice := [name for name, count in Counter(inputs + outputs).items() if count > 1]:
            raise QonnxError(f"Two inputs or outputs are named '{twice[0]}'. Rename one.")
        traced = trace(reference, requested_axes(reference.inputs, dynamic_shapes), exact=exact)
        if strict and traced.findings.kept:
            places = "\n".join(f"  {kept}" for kept in traced.findings.kept)
            raise QonnxError(f"strict=True, but these quantizers cannot become QDQ:\n{places}")
        lowered = lower(translate(traced), inputs, outputs, exact)

    proto = _serialize(lowered.model)
    parity = _require_parity(proto, traced.example, "on the example inputs")
    for size, record in traced.resized.items():
        _require_parity(proto, record, f"at {size}")
    title = f"Exported {type(reference.model).__name__}" + (f" to {path}" if path else "")
    cautions = list(reference.cautions)
    if not (lowered.manifest.activations or lowered.manifest.weights or traced.findings.kept):
        cautions.append("The model has no quantizer, so the file is in float. See `quantize`.")
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    summary = summarize(title, proto, lowered, parity, traced, reference, cautions)
    return Exported(ExportResult(proto, path, parity, summary), traced.example)


def _serialize(model: ir.Model) -> onnx.ModelProto:
    constants = [value.const_value for value in model.graph.initializers.values()]
    if (
        sum(tensor.nbytes for tensor in constants if tensor is not None)
        > onnx.checker.MAXIMUM_PROTOBUF
    ):
        raise QonnxError("The file would exceed 2 GB, which is not supported. Export it in parts.")
    proto = ir.to_proto(model)
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise QonnxError(
            f"The translated graph is not valid ONNX, so nothing was saved ({brief(error)}). "
            "Write the step that it names with other operators."
        ) from error
    return proto


def _require_parity(proto: onnx.ModelProto, record: Record, when: str) -> ParityReport:
    report = judge(proto, record)
    if not report.ok:
        raise QonnxError(
            f"The file does not match PyTorch {when}, so it was not saved. The first row that "
            f"fails names the place.\n{report}"
        )
    return report
