"""A record as a file: a NumPy .npz archive, without pickles."""

import io
import json
import os
from typing import Any

import numpy as np

from qonnx_core.errors import MALFORMED, QonnxError, brief
from qonnx_core.formats.record import Record, RecordedActivation, WeightCodes
from qonnx_core.scheme.grid import Grid

HEADER = "qonnx_reference"
VERSION = 2


def to_bytes(record: Record) -> bytes:
    arrays: dict[str, Any] = {}

    def stored(array: np.ndarray) -> str:
        arrays[key := f"array{len(arrays)}"] = array
        return key

    activations = {
        name: {
            **vars(recorded),
            "codes": stored(recorded.codes),
            "margins": stored(recorded.margins),
            "grid": recorded.grid and recorded.grid.to_json(),
        }
        for name, recorded in record.activations.items()
    }
    weights = {
        name: {
            "grid": weight.grid and weight.grid.to_json(),
            "shape": weight.shape,
            "row_hashes": {axis: stored(hashes) for axis, hashes in weight.row_hashes.items()},
        }
        for name, weight in record.weights.items()
    }
    header = {"version": VERSION, "taps": activations, "weights": weights}
    header |= {side: list(map(stored, getattr(record, side))) for side in ("inputs", "outputs")}
    arrays[HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def from_arrays(arrays: dict[str, np.ndarray], path: str | os.PathLike[str]) -> Record:
    try:
        header = json.loads(arrays[HEADER].tobytes())
        if header["version"] > VERSION:
            raise QonnxError(
                f"The reference '{path}' has format version {header['version']}, but this release "
                f"reads up to {VERSION}. Upgrade qonnx-toolchain."
            )
        activations = {
            name: _recorded_activation(entry, arrays) for name, entry in header["taps"].items()
        }
        weights = {
            name: WeightCodes(
                entry["grid"] and Grid.from_json(entry["grid"]),
                tuple(entry["shape"]),
                {int(axis): arrays[key] for axis, key in entry["row_hashes"].items()},
            )
            for name, entry in header["weights"].items()
        }
        inputs, outputs = ([arrays[key] for key in header[side]] for side in ("inputs", "outputs"))
        return Record(inputs, activations, weights, outputs)
    except MALFORMED as error:
        raise QonnxError(
            f"The reference '{path}' is corrupt ({brief(error)}). Export it again."
        ) from error


def _recorded_activation(
    entry: dict[str, Any], arrays: dict[str, np.ndarray]
) -> RecordedActivation:
    codes, margins = arrays[entry["codes"]], arrays[entry["margins"]]
    if codes.shape != margins.shape:
        raise ValueError("its codes and margins differ in shape")
    grid = entry["grid"] and Grid.from_json(entry["grid"])
    numbers = float(entry["noise"]), grid, int(entry["largest_flip"]), bool(entry["has_nan"])
    clipped = None if entry["clipped"] is None else float(entry["clipped"])
    histogram = tuple(map(float, entry["histogram"]))
    if not all(0 <= share <= 1 for share in (*histogram, clipped or 0)):
        raise ValueError("a share is not between 0 and 1")
    return RecordedActivation(codes, margins, *numbers, clipped, histogram)
