"""The files that a call reads. `saving` replaces none of them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

_ARRAY_SUFFIXES = (".npy", ".npz")


def files_read(model: object, *data: object) -> tuple[Path, ...]:
    """Those behind a model and its data, in any form that we take, with their links followed."""
    files = [*_model_files(model), *(file for each in data for file in _data_files(each))]
    return tuple(dict.fromkeys(Path(os.path.realpath(file)) for file in files))


def array_files(folder: Path) -> list[Path]:
    """In the order of their names. macOS leaves a hidden twin beside each file that it copies."""
    listed = sorted(folder.iterdir())
    return [p for p in listed if p.suffix.lower() in _ARRAY_SUFFIXES and p.name[0] != "."]


def _model_files(model: object) -> list[Path]:
    files, folders = [], {Path()}
    try:
        if isinstance(model, str | os.PathLike):
            files.append(path := Path(model))
            folders = {path.parent, path.resolve().parent}
            # A pipe can be read only once.
            model = path.read_bytes() if path.is_file() else None
        if isinstance(model, bytes):
            model = onnx.load_model_from_string(model)
    except Exception:  # Loading says what is wrong with it.
        return files
    if isinstance(model, ir.Model):
        tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
        return [Path(t.path) for t in tensors if isinstance(t, ir.ExternalTensor)]
    locations = set(_locations(model)) if isinstance(model, onnx.ModelProto) else ()
    return files + [folder / name for folder in folders for name in locations if "\0" not in name]


def _locations(message: Any) -> Iterator[str]:
    """Of every tensor with external data, also in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield from (str(entry.value) for entry in message.external_data if entry.key == "location")
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from _locations(part)


def _data_files(data: object) -> Iterator[Path]:
    if isinstance(data, str | os.PathLike):
        try:
            yield from array_files(Path(data))
        except OSError:  # It is a file, or reading says what is wrong with it.
            yield Path(data)
    elif isinstance(data, np.lib.npyio.NpzFile):
        yield from _data_files(data.zip and data.zip.filename)
    elif isinstance(data, np.memmap):
        yield from _data_files(data.filename)
    elif isinstance(data, Mapping | list | tuple):
        for part in data.values() if isinstance(data, Mapping) else data:
            yield from _data_files(part)
