"""Read a model from wherever the user holds it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir

from qonnx_core.errors import QonnxError, UnreadableModel, brief
from qonnx_core.formats.external_data import map_external_data
from qonnx_core.formats.soundness import check_functions, check_sources, check_text

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model

COMPILED, COMPILED_VERSION = "qonnx_compiled", 1


def load_model(source: ModelSource, proto: onnx.ModelProto | None = None) -> ir.Model:
    """A private copy of the model, which the caller may edit. `proto` is from `parse_model`."""
    if isinstance(source, ir.Model):
        return source.clone()
    proto, name = proto or parse_model(source), _name_of(source)
    with _reading(name):
        _require_supported(proto, name)
        model = ir.from_proto(proto)
        # A model in memory has its external data in the current folder.
        is_file = isinstance(source, str | os.PathLike)
        map_external_data(model, Path(source if is_file else "model.onnx"))  # type: ignore[arg-type]
        check_text(model)
        check_functions(model)
        check_sources(model)
        model.graph.sort()
    if (version := model.metadata_props.get(COMPILED, "1")) not in map(
        str, range(1, COMPILED_VERSION + 1)
    ):
        raise QonnxError(
            f"The model in {name} is compiled in format version {version[:20]}, but this release "
            f"reads up to {COMPILED_VERSION}. Upgrade qonnx-toolchain, or compile it again."
        )
    return model


def parse_model(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> onnx.ModelProto:
    """Without any external data."""
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise QonnxError(
            "Expected the path of an ONNX file, its bytes or an onnx.ModelProto, "
            f"but got a {type(source).__name__}."
        )
    with _reading(_name_of(source)):
        if isinstance(source, str | os.PathLike):
            if (path := Path(source)).exists() and not path.is_file() and not path.is_fifo():
                raise OSError("it is no file")
            source = path.read_bytes()
        proto = onnx.load_model_from_string(source) if isinstance(source, bytes) else source
        if not proto.ir_version or not proto.graph.output or not proto.opset_import:
            raise ValueError("it lacks a version, an operator set or a graph with outputs")
    return proto


def _name_of(source: ModelSource) -> str:
    return f"'{os.fspath(source)}'" if isinstance(source, str | os.PathLike) else "the given data"


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (QonnxError, MemoryError):
        raise
    except OSError as error:
        raise QonnxError(
            f"Expected an ONNX file at {name}, but cannot read it: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error
    except Exception as error:
        raise UnreadableModel(
            f"Expected an ONNX model in {name}, but it is corrupt, incomplete or of another "
            f"format ({brief(error)}). Copy or export it again."
        ) from error


def _require_supported(proto: onnx.ModelProto, name: str) -> None:
    """Valid ONNX that onnx_ir cannot hold."""
    graph = proto.graph
    types = [value.type for value in (*graph.input, *graph.output, *graph.value_info)]
    has_maps = any(
        kind.HasField("map_type") or kind.sequence_type.elem_type.HasField("map_type")
        for kind in types
    )
    if has_maps or graph.sparse_initializer:
        raise UnreadableModel(
            f"The model in {name} has {'maps' if has_maps else 'sparse weights'}, so it can be "
            "run, in Session, but not analysed. Export it with dense tensors alone."
        )


def require_source(model: ir.Model) -> ir.Model:
    if COMPILED in model.metadata_props:
        raise QonnxError(
            "The file is compiled for the CPU, and can only be run there. Use the file that it was "
            "compiled from."
        )
    return model
