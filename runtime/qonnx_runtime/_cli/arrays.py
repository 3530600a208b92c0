"""Read a model's inputs from NumPy files, or make some up."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from qonnx_core.errors import QonnxError
from qonnx_core.graph.interface import TensorInfo
from qonnx_runtime._session.arrays import as_inputs, reading

# For an open axis. Nets of five halvings divide it.
PROBE_SIZE = 64
LARGEST_ARCHIVE = 8 * 2**30
# Real data does not pack so well, so above this size such an archive is taken for a bomb.
_HARMLESS_SIZE, _BEST_RATIO = 2**30, 200
_CACHE_AXES = {"past", "sequence", "total"}


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """An .npy file gives one array, under the name that `numpy.savez` gives its first."""
    with reading(path):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(entry.file_size for entry in archive.infolist())
            if size > min(LARGEST_ARCHIVE, max(_HARMLESS_SIZE, _BEST_RATIO * path.stat().st_size)):
                raise QonnxError(
                    f"'{path}' unpacks to {size / 2**30:.1f} GiB. The limit is 8 GiB, and above "
                    f"1 GiB also {_BEST_RATIO} times the file's size. Use fewer or smaller inputs."
                )
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            arrays = {name: loaded[name] for name in loaded}
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("it holds other things than arrays")
        return arrays


def inputs_from(
    expected: Sequence[TensorInfo],
    path: Path | None,
    open_size: int | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> list[np.ndarray]:
    """Without a file, seeded noise at batch 1, with `open_size` for other dynamic axes.

    `shapes` has, by name, an input's whole shape or the size of a dynamic axis.
    """
    if path is not None:
        return as_inputs(expected, read_arrays(path))
    shapes = shapes or {}
    axes = _axis_sizes(expected, shapes)
    if {axis for info in expected for axis in info.shape or ()} >= _CACHE_AXES:
        # A decoder's mask covers the cached tokens and the new ones.
        past, new = (axes.get(name, open_size) for name in ("past", "sequence"))
        if past and new:
            axes.setdefault("total", past + new)
    random, inputs = np.random.default_rng(0), []
    for info in expected:
        shape = shapes.get(info.name) or _shape_of(info, axes, open_size)
        if info.dtype is None or shape is None:
            raise QonnxError(
                f"The size of the input {info} is open. Give it with --shape, or pass --inputs."
            )
        noise = random.standard_normal(shape) if "float" in info.dtype.name else np.ones(shape)
        inputs.append(np.asarray(noise).astype(info.dtype))
    return inputs


def _axis_sizes(
    expected: Sequence[TensorInfo], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, int]:
    """One input's shape also settles the axes that it shares with the others."""
    inputs = {info.name: info.shape or () for info in expected}
    names = {axis for shape in inputs.values() for axis in shape if isinstance(axis, str)}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name in inputs:
            pairs = zip(inputs[name], shape, strict=False)
            sizes |= {axis: size for axis, size in pairs if isinstance(axis, str)}
        elif name in names and len(shape) == 1:
            sizes[name] = shape[0]
        else:
            raise QonnxError(
                f"Expected --shape to give an input's shape or one axis's size, but got '{name}'. "
                f"The inputs are {'; '.join(map(str, expected))}."
            )
    return sizes


def _shape_of(
    info: TensorInfo, axes: Mapping[str, int], open_size: int | None
) -> tuple[int, ...] | None:
    if info.shape is None:
        return None
    sizes = [
        size if isinstance(size, int) and size >= 0 else axes.get(str(size), open_size if i else 1)
        for i, size in enumerate(info.shape)
    ]
    return None if None in sizes else tuple(size or 0 for size in sizes)
