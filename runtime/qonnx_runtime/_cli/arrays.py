"""Read a model's inputs from NumPy files, or make some up."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qonnx_core.errors import QonnxError, brief
from qonnx_core.graph.interface import TensorInfo
from qonnx_runtime._session.inputs import bind

LARGEST_ARCHIVE = 8 * 2**30
# Real data does not pack so well, so above this size such an archive is taken for a bomb.
_HARMLESS_SIZE, _BEST_RATIO = 2**30, 200


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """An .npy file gives one array, under the name that `numpy.savez` gives its first."""
    try:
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
    except QonnxError:
        raise
    except OSError as error:
        raise QonnxError(f"Cannot read '{path}': {error.strerror or error}.") from error
    except Exception as error:
        raise QonnxError(
            f"Expected '{path}' to be from numpy.save or numpy.savez, without pickles, but it is "
            f"corrupt or of another format ({brief(error, 80)})."
        ) from error


def as_inputs(expected: Sequence[TensorInfo], arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
    """By name, or by position if `numpy.savez` was given no names."""
    named = dict(arrays)
    positional: list[np.ndarray] = []
    while (key := f"arr_{len(positional)}") in named:
        positional.append(named.pop(key))
    return list(bind(expected, positional, named).values())


def inputs_from(
    expected: Sequence[TensorInfo], path: Path | None, open_size: int | None = None
) -> list[np.ndarray]:
    """Without a file, seeded noise at batch 1, with `open_size` for other dynamic axes."""
    if path is not None:
        return as_inputs(expected, read_arrays(path))
    random, inputs = np.random.default_rng(0), []
    for info in expected:
        sizes = [size if isinstance(size, int) and size >= 0 else None for size in info.shape or ()]
        sizes[1:] = [open_size if size is None else size for size in sizes[1:]]
        if info.dtype is None or info.shape is None or None in sizes[1:]:
            raise QonnxError(f"The size of the input {info} is open. Pass a file with --inputs.")
        shape = [size or 1 for size in sizes]
        noise = random.standard_normal(shape) if info.dtype.kind == "f" else np.ones(shape)
        inputs.append(noise.astype(info.dtype))
    return inputs
