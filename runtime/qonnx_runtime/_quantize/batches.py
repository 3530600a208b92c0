"""Turn whatever holds the calibration data into checked inputs for the model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.calibration.data import CalibrationData
from qonnx_core.errors import QonnxError
from qonnx_core.graph.interface import TensorInfo, describe_inputs
from qonnx_runtime._quantize.array_files import batches_in, files_at
from qonnx_runtime._session.arrays import as_inputs
from qonnx_runtime._stock import RunFailure, open_session, run_by_name

Feeds = dict[str, np.ndarray]
# For each open axis but the first.
_GUESSED_SIZES = (32, 1, 3)
_SILENT = 4


class Batches(CalibrationData[Feeds]):
    def arrays(self, batch: Feeds) -> list[np.ndarray]:
        return list(batch.values())

    def copy(self, batch: Feeds, part: Callable[[Any], Any] = lambda x: x) -> Feeds:
        return {name: part(x).copy() for name, x in batch.items()}


def read_feeds(source: Any, expected: Sequence[TensorInfo]) -> Iterator[Feeds]:
    if isinstance(source, str | os.PathLike):
        source = (x for file in files_at(Path(source)) for x in batches_in(file, expected))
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
    return _checked(source, expected)


def read_sequences(source: Any, expected: Sequence[TensorInfo]) -> Iterator[Iterator[Feeds]]:
    """Each file is one sequence, and so is each item of an iterable."""
    if isinstance(source, str | os.PathLike):
        source = (batches_in(file, expected, most_rows=1) for file in files_at(Path(source)))
    for steps in source if isinstance(source, Iterable) else [source]:
        if isinstance(steps, Mapping | np.ndarray) or not isinstance(steps, Iterable):
            raise QonnxError("With state, each batch is one sequence: a list of its steps' inputs.")
        yield _checked(steps, expected)


def in_fixed_shapes(
    model: ir.Model, batches: Iterator[Feeds], example: Feeds, is_guessed: bool
) -> Iterator[Feeds]:
    """Fix an open batch at 1 and other sizes at the example's, and give the samples one by one."""
    opened = [x for x in model.graph.inputs if x.shape is None or not x.shape.is_static()]
    if opened and is_guessed:
        raise QonnxError("The target needs fixed shapes. Pass calibration data, which gives them.")
    batched = {str(x.name) for x in opened if x.shape and not isinstance(x.shape[0], int)}
    shapes = {n: (1, *x.shape[1:]) if n in batched else x.shape for n, x in example.items()}
    for value in opened:
        value.shape = ir.Shape(shapes[str(value.name)])
    for value in model.graph.outputs if opened else ():
        value.shape = None
    for batch in batches:
        for row in range(min((len(batch[name]) for name in batched), default=1)):
            sample = {n: x[row : row + 1] if n in batched else x for n, x in batch.items()}
            if name := next((n for n, x in sample.items() if x.shape != shapes[n]), None):
                raise QonnxError(
                    f"The target needs fixed shapes, but '{name}' is {list(shapes[name])} in one "
                    f"sample and {list(sample[name].shape)} in another. Pad them to one size."
                )
            yield sample


def made_up_example(model: ir.Model) -> Feeds | None:
    """Inputs that it takes, if guessing finds any. They serve to check a file, never to fit it."""
    session, random = open_session(model, log_severity_level=_SILENT), np.random.default_rng(0)
    for size in _GUESSED_SIZES:
        feeds = {}
        for info in describe_inputs(model):
            if info.shape is None or info.dtype is None or info.dtype.kind not in "fiub":
                return None
            is_open = [not isinstance(n, int) or n < 0 for n in info.shape]
            shape: Any = [(size if i else 1) if is_open[i] else n for i, n in enumerate(info.shape)]
            values = random.random(shape) if info.dtype.kind == "f" else np.ones(shape)
            feeds[info.name] = np.asarray(values).astype(info.dtype)
        with suppress(RunFailure):
            run_by_name(session, feeds)
            return feeds
    return None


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
