"""Match arrays, as NumPy files hold them, to a model's inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from qonnx_core.errors import QonnxError, brief, warn
from qonnx_core.graph.interface import TensorInfo
from qonnx_runtime._session.inputs import bind


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a NumPy file into a refusal."""
    try:
        yield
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
    for place, info in enumerate(expected):
        if place < len(positional):
            positional[place] = _converted(info, positional[place])
        elif info.name in named:
            named[info.name] = _converted(info, named[info.name])
    return list(bind(expected, positional, named).values())


def _converted(info: TensorInfo, array: np.ndarray) -> np.ndarray:
    """NumPy saves float64 and int64 unless it is told otherwise, so those say nothing."""
    dtype, is_default = info.dtype, array.dtype.name in ("float64", "int64")
    if dtype is None or dtype.kind == "O" or not is_default or array.dtype.name == dtype.name:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if "float" in dtype.name:
        is_lost = np.isfinite(array) & ~np.isfinite(converted)
    else:
        is_lost = converted != array
    if is_lost.any():
        raise QonnxError(
            f"Expected input {info}, but got {array.dtype.name} with the value "
            f"{array[is_lost][0]}, which {dtype} cannot hold. Check the data."
        )
    warn(f"Converted the input '{info.name}' from {array.dtype.name} to {dtype}.")
    return converted
