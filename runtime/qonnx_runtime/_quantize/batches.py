"""Turn whatever holds the calibration data into checked inputs for the model."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qonnx_core.calibration.data import CalibrationData
from qonnx_core.errors import QonnxError
from qonnx_core.graph.interface import TensorInfo
from qonnx_runtime._quantize.array_files import batches_at
from qonnx_runtime._session.arrays import as_inputs

Feeds = dict[str, np.ndarray]


class Batches(CalibrationData[Feeds]):
    def arrays(self, batch: Feeds) -> list[np.ndarray]:
        return list(batch.values())

    def copy(self, batch: Feeds, part: Callable[[Any], Any] = lambda x: x) -> Feeds:
        return {name: part(x).copy() for name, x in batch.items()}


def read_batches(source: Any, expected: Sequence[TensorInfo], verbose: bool) -> Batches:
    if isinstance(source, str | os.PathLike):
        source = batches_at(Path(source), expected)
    # Iterating over an array would strip its batch axis.
    elif isinstance(source, Mapping) or hasattr(source, "shape"):
        source = [source]
    elif hasattr(source, "get_next"):
        # A CalibrationDataReader, as onnxruntime.quantization takes it.
        source = iter(source.get_next, None)
    elif not isinstance(source, Iterable):
        raise QonnxError(
            "Expected batches to be the path of an .npy file, an .npz file or a folder of them, or "
            f"an iterable of arrays, but got a {type(source).__name__}."
        )
    total = operator.length_hint(source)
    return Batches(_checked(source, expected), verbose, total)


def _checked(batches: Iterable[Any], expected: Sequence[TensorInfo]) -> Iterator[Feeds]:
    for index, batch in enumerate(batches):
        if not isinstance(batch, Mapping):
            arrays = batch if isinstance(batch, tuple | list) else [batch]
            batch = {f"arr_{place}": array for place, array in enumerate(arrays)}
        try:
            inputs = as_inputs(expected, {name: np.asarray(x) for name, x in batch.items()})
        except (QonnxError, TypeError, ValueError, RuntimeError) as error:
            raise QonnxError(f"Batch {index} does not suit the model. {error}") from error
        yield {info.name: x for info, x in zip(expected, inputs, strict=True)}
