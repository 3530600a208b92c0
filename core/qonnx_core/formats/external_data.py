"""Tensors that lie beside a model's file. They are mapped, and take memory only while in use."""

import mmap
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import QonnxError, UnreadableModel
from qonnx_core.graph.edits import every_node

# From here on, weights reach onnxruntime through files, since a protobuf would hold them thrice.
LARGE = 64 * 2**20
# Shape inference needs the smaller constants in the graph itself.
SMALLEST_EXTERNAL = 1024
_PIECE = 16 * 2**20
_IS_MAPPED = "qonnx_is_mapped"


def weight_bytes(model: ir.Model) -> int:
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def file_bytes(model: ir.Model) -> int:
    """Beside large weights the graph hardly counts, and they need not fit one protobuf."""
    return weights if (weights := weight_bytes(model)) > LARGE else ir.to_proto(model).ByteSize()


class _MappedTensor(ir.Tensor):
    def __init__(self, stored: ir.TensorProtocol, data: np.ndarray, mapping: mmap.mmap) -> None:
        array = data.view(stored.dtype.numpy()).reshape(stored.shape.numpy())
        super().__init__(array, stored.dtype, name=stored.name)
        self._bytes, self._mapping = data, mapping

    def pieces(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self._bytes), _PIECE):
            yield self._bytes[start : start + _PIECE]
            if hasattr(mmap, "MADV_DONTNEED"):
                self._mapping.madvise(mmap.MADV_DONTNEED)

    def tofile(self, file: Any) -> None:
        for piece in self.pieces():
            file.write(piece.data)


def pieces(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    """Its stored bytes, without a copy of them all."""
    if isinstance(tensor, _MappedTensor):
        yield from tensor.pieces()
    elif tensor.nbytes < _PIECE or tensor.dtype.bitwidth < 8 or sys.byteorder != "little":
        yield np.frombuffer(tensor.tobytes(), np.uint8)
    else:
        data = tensor.numpy().reshape(-1).view(np.uint8)
        yield from (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))


def map_external_data(model: ir.Model, path: Path) -> None:
    """`path` is the model's own file. The data outlives the removal of its files."""
    mappings: dict[str, mmap.mmap] = {}

    def mapped(tensor: Any) -> Any:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if not tensor.size:
            return ir.Tensor(np.zeros(tensor.shape.numpy(), tensor.dtype.numpy()), name=tensor.name)
        if (location := str(tensor.location)) not in mappings:
            mappings[location] = _open(location, path)
        mapping, start, size = mappings[location], tensor.offset or 0, tensor.nbytes
        if tensor.length not in (None, size) or not 0 <= start <= len(mapping) - size:
            raise QonnxError(
                f"The external data '{location}' is too short for the tensor '{tensor.name}', or "
                "belongs to another model. Copy both files again."
            )
        data = np.frombuffer(mapping, np.uint8, size, start)
        if tensor.dtype.bitwidth < 8:
            return ir.PackedTensor(data, tensor.dtype, shape=tensor.shape, name=tensor.name)
        return _MappedTensor(tensor, data, mapping)

    for graph in model.graphs():
        for value in graph.initializers.values():
            value.const_value = mapped(value.const_value)
    for node in every_node(model):
        for attribute in list(node.attributes.values()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes.add(ir.AttrTensor(attribute.name, mapped(attribute.value)))
    model.meta[_IS_MAPPED] = bool(mappings)


def has_external_data(model: ir.Model) -> bool:
    """Whether the file that it was read from has any."""
    return bool(model.meta.get(_IS_MAPPED))


def _open(location: str, path: Path) -> mmap.mmap:
    file = (path.parent / location).resolve()
    # A download cache keeps the model and its data as links into one other folder.
    folders = path.parent.resolve(), path.resolve().parent
    leaves = Path(location).is_absolute() or ".." in Path(location).parts
    if leaves or not any(map(file.is_relative_to, folders)):
        raise QonnxError(
            f"The model names external data outside its own folder ('{location}'), which is never "
            "read. Save the model again with its data beside it."
        )
    if not file.is_file() or not file.stat().st_size:
        raise UnreadableModel(
            f"The model's weights are in '{location}', but '{path.parent / location}' is missing "
            "or empty. Keep that file beside the model, and pass the model's path."
        )
    with file.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
