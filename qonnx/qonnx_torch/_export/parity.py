"""`validate_parity`: record what PyTorch computes, and judge a file against it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from qonnx_core.errors import QonnxError, warn
from qonnx_core.formats.inputs import files_read
from qonnx_core.formats.loading import ModelSource, load_model
from qonnx_core.formats.manifest import Manifest
from qonnx_core.formats.record import Record
from qonnx_core.graph.interface import TensorInfo, describe_inputs
from qonnx_core.parity.report import ParityReport
from qonnx_runtime.internal import judge_file, require_device, require_inputs
from qonnx_torch._export.capture.axes import Axis
from qonnx_torch._export.capture.program import Capture
from qonnx_torch._export.capture.reference import Exportable, Reference, plain_settings
from qonnx_torch._export.capture.signature import has_cache
from qonnx_torch._export.capture.steps import Part, part_of
from qonnx_torch._export.pipeline import best_attempt, trace
from qonnx_torch._export.recognize.findings import Findings
from qonnx_torch._export.record.recorder import Recorder, record
from qonnx_torch._export.record.unsteadiness import own_noise, training_rows
from qonnx_torch._support.conventions import TARGETS
from qonnx_torch._support.trees import as_dicts, tensors_in

Arguments = tuple[Any, Mapping[str, Any] | None]


def validate_parity(
    model: Exportable,
    f: ModelSource,
    args: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    batches: Iterable[Any] | None = None,
    device: str = "cpu",
    same_bits: bool = True,
) -> ParityReport:
    """Check an ONNX file against `model`, layer by layer.

    Each layer is fed PyTorch's own values. Its codes may then differ by one step at most, and
    only where a value lay next to a rounding boundary.

    Args:
        model: The model that was exported, in eval mode. It is not changed.
        f: The path of the file, its bytes, or an `onnx.ModelProto`, from any exporter.
        args: Inputs, as a tuple.
        kwargs: Inputs by keyword. For a file with a key-value cache they are a prompt or, with
            a cache among them, a later step.
        batches: In place of those two, any iterable of tensors, tuples of positional arguments
            or dicts of keywords. One is in memory at a time.
        device: Where the file runs, as for `Session`. PyTorch's side always runs on the CPU.
        same_bits: False checks the file as `Session(..., same_bits=False)` runs it.

    Returns:
        `.ok`, and `.layers` with a row for each quantized tensor and output. It prints as a table.
    """
    require_device(device)
    exported = load_model(f)
    declared, manifest = describe_inputs(exported), Manifest.read(exported) or Manifest()
    part = part_of([info.name for info in declared], [str(y.name) for y in exported.graph.outputs])
    del exported
    calls = (_unlabelled(call, declared) for call in _calls(args, kwargs, batches))
    if (first := next(calls, None)) is None:
        raise QonnxError("batches is empty. Pass at least one batch of inputs.")
    with plain_settings():
        reference = Reference(
            model, *first, part=part or (Part.DECODER if has_cache(*first) else None)
        )
        require_inputs(declared, reference.inputs.tensors)
        axes = _axes(declared) if part is None else _still_dynamic(reference.axes(None), declared)
        (captured, findings, example), _ = best_attempt(
            reference, lambda axes: trace(reference, axes, manifest.exact), axes
        )
        training, noise = training_rows(model, reference), own_noise(reference)
    for message in reference.warnings:
        warn(message)
    if part is not None:
        # The trace was of a step, and the call may be a prompt.
        example = _record(reference, captured, findings, declared, first)
    rest = (_record(reference, captured, findings, declared, call) for call in calls)
    report = judge_file(f, itertools.chain([example], rest), device, same_bits)
    layers = (*training, *report.layers)
    return replace(report, layers=layers, pytorch_noise=noise, _files=files_read(f))


def _calls(args: Any, kwargs: Any, batches: Iterable[Any] | None) -> Iterator[Arguments]:
    if batches is None:
        return iter([(args, kwargs)])
    if args is not None or kwargs or not isinstance(batches, Iterable) or hasattr(batches, "shape"):
        raise QonnxError("Expected either args and kwargs, or a list or other iterable as batches.")
    return (
        ((), batch)
        if isinstance(batch, Mapping)
        else (tuple(batch) if isinstance(batch, list) else batch, None)
        for batch in batches
    )


def _unlabelled(call: Arguments, declared: tuple[TensorInfo, ...]) -> Arguments:
    """So that the batches of calibration also serve for a file that takes no labels."""
    args, kwargs = call
    if not isinstance(kwargs, Mapping) or (args is None and not kwargs):
        return call
    # A file's inputs may have other names, so their number counts too.
    names = {info.name for info in declared}
    if len(list(tensors_in(as_dicts(call)))) <= len(names):
        return call
    return args, {k: v for k, v in kwargs.items() if k in names or k not in TARGETS}


def _axes(declared: tuple[TensorInfo, ...]) -> list[Axis]:
    """What is constant, and so what counts as a weight, depends on which sizes are fixed."""
    axes: dict[str, Axis] = {}
    for index, info in enumerate(declared):
        for number, size in enumerate(info.shape or ()):
            if not isinstance(size, int):
                name = size or f"{index}.{number}"
                axes.setdefault(name, Axis(name)).dimensions.append((index, number))
    return list(axes.values())


def _still_dynamic(axes: list[Axis], declared: tuple[TensorInfo, ...]) -> list[Axis]:
    dynamic = [dimension for axis in _axes(declared) for dimension in axis.dimensions]
    return [axis for axis in axes if axis.dimensions[0] in dynamic]


def _record(
    reference: Reference,
    captured: Capture,
    findings: Findings,
    declared: tuple[TensorInfo, ...],
    call: Arguments,
) -> Record:
    with plain_settings():
        inputs = reference.inputs_of(*call)
        by_name = dict(zip(inputs.names, inputs.tensors, strict=True))
        if set(by_name) != set(reference.inputs.names):
            raise QonnxError(f"Expected each batch to have the inputs {reference.inputs.names}.")
        tensors = [by_name[name] for name in reference.inputs.names]
        require_inputs(declared, tensors)
        return record(reference, Recorder(captured, findings), tensors, reference.run(tensors))
