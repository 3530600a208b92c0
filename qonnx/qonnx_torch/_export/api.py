"""`export_quantized`: its options, and where its files go."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, Never

import onnx
import onnx_ir as ir
from torch import nn

from qonnx_core.errors import QonnxError, brief
from qonnx_core.formats import saving
from qonnx_core.formats.external_data import weight_bytes
from qonnx_core.formats.reference_file import to_bytes
from qonnx_core.parity.report import ParityReport
from qonnx_core.targets.registry import target_named
from qonnx_core.text import wrapped
from qonnx_torch._export.capture.reference import Exportable
from qonnx_torch._export.capture.signature import has_cache
from qonnx_torch._export.capture.steps import Part
from qonnx_torch._export.pipeline import Draft, check, draft_of
from qonnx_torch._export.progress import Progress
from qonnx_torch._export.settings import (
    Settings,
    metadata_entries,
    refuse_options,
    require_defaults,
)
from qonnx_torch._support.conventions import has_encoder
from qonnx_torch._support.exclusive import one_thread_at_a_time
from qonnx_torch._support.torch_internals import unwrapped


@dataclass(frozen=True)
class ExportResult:
    model: onnx.ModelProto = field(repr=False)
    path: Path | None
    parity: ParityReport = field(repr=False)
    summary: str = field(repr=False)
    # For an encoder-decoder with a cache, the file that runs once, before this one.
    encoder: "ExportResult | None" = None

    def __str__(self) -> str:
        return wrapped(self.summary)


@dataclass(frozen=True)
class _File:
    settings: Settings
    path: Path | None
    reference: Path | None


def export_quantized(
    model: Exportable,
    args: Any = None,
    f: str | os.PathLike[str] | BinaryIO | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
    use_cache: bool = False,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    target: str = "onnxruntime",
    opset_version: int | None = None,
    external_data: bool | None = None,
    inline_functions: bool = False,
    pack_weights: bool | None = None,
    strict: bool = False,
    exact: bool = False,
    reference: str | os.PathLike[str] | None = None,
    metadata: Mapping[str, object] | None = None,
    verbose: bool = True,
    dynamo: Literal[True] = True,
    export_params: Literal[True] = True,
    **unknown: Never,
) -> ExportResult:
    """Export `model`, as it runs in eval mode, to standard QDQ ONNX.

    The file is checked against PyTorch before it is saved. On any failure, a `QonnxError` is
    raised, and neither the model nor an existing file has changed.

    Args:
        model: Any `torch.nn.Module`, or a `torch.export.ExportedProgram`.
        args: Example inputs: a tuple, or a mapping of keywords as `quantize` takes a batch.
            Typical data makes the check most telling. They may be left out if the model says what
            it takes, as one from `quantize` does.
        f: A path, or a file object for bytes. If None, it is only returned.
        kwargs: Example inputs by keyword.
        dynamic_shapes: As for `torch.onnx.export`. By default the batch, and each axis that
            varied in calibration, is dynamic where the model allows. `{}` fixes every size.
        use_cache: Export a decoder with its key-value cache: one file for the prompt and for each
            step. A transformers cache among the example inputs implies it. An encoder-decoder's
            encoder becomes a second file, such as `model.encoder.onnx`.
        input_names: Names for the file's first inputs. By default those in `forward`.
        output_names: Names for its first outputs.
        target: The runtime that the file is for: "onnxruntime" (any CPU), "vnni", "arm", "cuda",
            "openvino", "openvino-vnni", "tensorrt", "qnn" or "qonnx".
        opset_version: From 17 to 23. By default 21, and 20 for TensorRT.
        external_data: Save the weights beside the file, as `<f>.data`. By default only if they
            exceed ONNX's limit of 2 GB; `.model` then refers to them and does not hold them.
        inline_functions: Write no model-local functions, for tools that cannot read them.
        pack_weights: Store weights of 4 bits or fewer several to a byte. By default the large
            ones are, for onnxruntime.
        strict: Fail if a quantizer cannot become QDQ, instead of keeping it as float arithmetic.
        exact: Keep every bit of each quantizer's arithmetic. Layers then run in float.
        reference: Also save here what PyTorch computed on the example, for `qonnx verify`.
        metadata: Entries for the file's `metadata_props`, such as class names. A value that is no
            string is stored as its `str`. Keys that start with "qonnx_" are ours.
        verbose: Print the summary, and the stages of a long export as it goes.
        dynamo: Only True, as in `torch.onnx.export`.
        export_params: Likewise.

    Returns:
        `.model` (an `onnx.ModelProto`), `.path`, `.parity` (as from `validate_parity`) and
        `.summary`. `.encoder` has the same for an encoder's file, if there is one.
    """
    refuse_options(unknown)
    require_defaults(dynamo=dynamo, export_params=export_params)
    if isinstance(args, str | os.PathLike):
        raise QonnxError(f"Expected example inputs, but got a path. Pass it as f={args!r}.")
    settings = Settings(
        dynamic_shapes=dynamic_shapes,
        input_names=input_names,
        output_names=output_names,
        target=target_named(target),
        opset_version=opset_version,
        inline_functions=inline_functions,
        pack_weights=pack_weights,
        strict=strict,
        exact=exact,
    )
    entries = metadata_entries(metadata)
    progress = Progress(verbose, len(list(model.modules())) if isinstance(model, nn.Module) else 0)
    path, record_path = _destinations(f, reference, external_data)
    parts: dict[Part | None, _File] = {}
    part = Part.DECODER if use_cache or has_cache(args, kwargs) else None
    if part and isinstance(model, nn.Module) and has_encoder(unwrapped(model)):
        if f is not None and path is None:
            raise QonnxError("An encoder-decoder with a cache takes two files. Pass a path as f.")
        plain = replace(settings, input_names=None, output_names=None)
        parts[Part.ENCODER] = _File(plain, _for_encoder(path), _for_encoder(record_path))
    parts[part] = _File(settings, path, record_path)
    written = _outputs(parts.values(), f, external_data)

    checked: list[tuple[_File, Draft, ParityReport]] = []
    for part, file in parts.items():
        draft = draft_of(model, args, kwargs, part, file.settings, progress)
        draft.model.metadata_props.update(entries)
        size = weight_bytes(draft.model)
        if size > saving.LARGEST_WEIGHTS and (path is None or external_data is False):
            raise QonnxError(
                f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds under 2. Pass a "
                "path as f, and leave external_data out."
            )
        with one_thread_at_a_time():  # Another export would silence its warnings.
            checked.append((file, draft, check(draft, progress, written)))
    summaries = [each.summary.text(each.model, parity, to.path) for to, each, parity in checked]

    if path is None:
        _write_stream(draft.model, f)
    contents: dict[Path, ir.Model | bytes] = {}
    for to, each, _ in checked:
        contents |= {to.path: each.model} if to.path else {}
        contents |= {to.reference: to_bytes(each.example)} if to.reference else {}
    # The model and its example come from memory.
    saving.save(contents, inputs=(), external_data=external_data)
    *encoder, result = (
        ExportResult(as_proto(each.model, to.path), to.path, parity, summary)
        for (to, each, parity), summary in zip(checked, summaries, strict=True)
    )
    if verbose:
        print(wrapped("\n".join(summaries)))
    return replace(result, encoder=encoder[0]) if encoder else result


def as_proto(model: ir.Model, path: Path | None) -> onnx.ModelProto:
    if path is not None and weight_bytes(model) > saving.LARGEST_WEIGHTS:
        return onnx.load(path, format="protobuf", load_external_data=False)
    return ir.to_proto(model)


def _for_encoder(path: Path | None) -> Path | None:
    return path and path.with_suffix(f".encoder{path.suffix}")


def _destinations(f: Any, reference: Any, external_data: Any) -> tuple[Path | None, Path | None]:
    is_stream = hasattr(f, "write") and not isinstance(f, os.PathLike)
    if is_stream and (isinstance(f, io.TextIOBase) or getattr(f, "closed", False)):
        raise QonnxError('Expected a file object that is open for bytes, as from open(path, "wb").')
    path = None if f is None or is_stream else saving.as_output(f)
    if not isinstance(external_data, bool | None) or (external_data and path is None):
        raise QonnxError("Expected external_data to be True or False. True needs a path as f.")
    return path, None if reference is None else saving.as_output(reference)


def _outputs(files: Iterable[_File], f: Any, external_data: bool | None) -> tuple[Path, ...]:
    """The files that it may write. It refuses two that are the same, before the work."""
    # A file object has its file open already.
    name = None if isinstance(f, os.PathLike) else getattr(f, "name", None)
    paths = [Path(name)] if isinstance(name, str) and Path(name).is_file() else []
    for file in files:
        paths += saving.model_paths(file.path, external_data) if file.path else []
        paths += [file.reference] if file.reference else []
    saving.check_outputs(paths, inputs=())
    return tuple(each.absolute() for path in paths for each in (path, saving.data_path(path)))


def _write_stream(model: ir.Model, stream: Any) -> None:
    rest = memoryview(b"" if stream is None else ir.to_proto(model).SerializeToString())
    try:
        while rest:
            # An unbuffered stream may take only a part.
            written = stream.write(rest.tobytes())
            rest = rest[written if isinstance(written, int) else len(rest) :]
    except (OSError, TypeError, ValueError) as error:
        raise QonnxError(
            f"Cannot write to the file object ({brief(error)}). Pass a path."
        ) from error
