"""Read calibration batches from .npy and .npz files, a few rows at a time."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from qonnx_core.errors import QonnxError
from qonnx_core.formats.inputs import array_files
from qonnx_core.graph.interface import TensorInfo
from qonnx_runtime._session.arrays import reading

# Where the model leaves the batch size open, a batch ends at either limit.
_MOST_ROWS, _MOST_BYTES = 8, 2**21


def files_at(path: Path) -> Sequence[Path]:
    """That one, or each in a folder in the order of their names."""
    with reading(path):
        files = array_files(path) if path.is_dir() else [path]
    if not files:
        raise QonnxError(f"The folder '{path}' has no .npy or .npz file. Save inputs there.")
    return files


def batches_in(
    file: Path, expected: Sequence[TensorInfo], most_rows: int = _MOST_ROWS
) -> Iterator[dict[str, np.ndarray]]:
    with reading(file), ExitStack() as stack:
        yield from _split(_open_arrays(file, stack), expected, most_rows)


class _StoredArray:
    """An array in a stream, which need not fit in memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        is_old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(stream)
        if self.dtype.hasobject:
            raise ValueError("it holds Python objects")
        self._stream = stream

    def whole(self) -> np.ndarray:
        return self._read(self.shape[::-1]).T if self._is_fortran else self._read(self.shape)

    def parts(self, rows: int) -> Iterator[np.ndarray]:
        # In Fortran order, each row is spread over the whole file.
        whole = self.whole() if self._is_fortran else None
        for start in range(0, self.shape[0], rows):
            shape = min(rows, self.shape[0] - start), *self.shape[1:]
            yield self._read(shape) if whole is None else whole[start : start + rows]

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        data = self._stream.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)


def _open_arrays(file: Path, stack: ExitStack) -> dict[str, _StoredArray]:
    if not zipfile.is_zipfile(file):
        return {"arr_0": _StoredArray(stack.enter_context(file.open("rb")))}
    archive = stack.enter_context(zipfile.ZipFile(file))
    return {
        name.removesuffix(".npy"): _StoredArray(stack.enter_context(archive.open(name)))
        for name in archive.namelist()
    }


def _split(
    arrays: dict[str, _StoredArray], expected: Sequence[TensorInfo], most_rows: int
) -> Iterator[dict[str, np.ndarray]]:
    """A file may hold one sample without the batch axis, any number of them, or whole batches."""
    inputs = {key: info for i, info in enumerate(expected) for key in (f"arr_{i}", info.name)}
    shapes = {name: inputs[name].shape if name in inputs else None for name in arrays}
    extra_axes = {len(arrays[n].shape) - len(s) for n, s in shapes.items() if s is not None} or {0}
    lengths = {array.shape[0] if array.shape else 0 for array in arrays.values()}
    if extra_axes == {-1}:
        yield {name: array.whole()[None] for name, array in arrays.items()}
    elif extra_axes not in ({0}, {1}) or len(lengths) != 1 or 0 in lengths:
        yield {name: array.whole() for name, array in arrays.items()}
    elif extra_axes == {1}:
        for parts in zip(*(array.parts(1) for array in arrays.values()), strict=True):
            yield {name: part[0] for name, part in zip(arrays, parts, strict=True)}
    else:
        rows = _fixed_batch_size(expected) or min(_open_batch_size(arrays), most_rows)
        for parts in zip(*(array.parts(rows) for array in arrays.values()), strict=True):
            # What is left over cannot fill a batch of fixed size.
            if len(parts[0]) in (rows, *lengths) or not _fixed_batch_size(expected):
                yield dict(zip(arrays, parts, strict=True))


def _fixed_batch_size(expected: Sequence[TensorInfo]) -> int | None:
    sizes = (info.shape[0] for info in expected if info.shape)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def _open_batch_size(arrays: dict[str, _StoredArray]) -> int:
    row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values())
    return max(_MOST_BYTES // max(row_bytes, 1), 1)
