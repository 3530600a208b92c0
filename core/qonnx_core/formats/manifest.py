"""The metadata that maps each quantizer of the PyTorch model to a tensor in the file."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import MALFORMED, QonnxError, brief
from qonnx_core.formats.external_data import pieces
from qonnx_core.scheme.decoding import Decoding, Step, Stored
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.packing import unpack_codes

KEY = "qonnx_toolchain"
VERSION = 4


@dataclass(frozen=True)
class ActivationEntry:
    """A quantizer on computed values. Without a grid, a bare rounding step of the user's."""

    name: str
    tensor: str
    grid: Grid | None
    # The tensor holds the grid's codes plus this.
    shift: int = 0


@dataclass(frozen=True)
class WeightEntry:
    """Stored codes: `tensor = multiplier * code + shift`, with a pair for all or for each channel.

    `axis` counts as in PyTorch, before any transposing. A channel's multiplier is 0 if its codes
    were not kept.
    """

    name: str
    tensor: str
    grid: Grid
    multiplier: np.ndarray
    shift: np.ndarray
    axis: int
    transposed: bool
    # The tensor holds each value as two that add up to it, side by side along axis 2.
    halved: bool
    # If not 0, the tensor is bytes that hold codes of this many bits, in C order. With 4 or 8,
    # each row is filled up to whole blocks.
    packed_bits: int = 0

    def unpacked(self, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The tensor with a value for each code, given the weight's shape in PyTorch."""
        if self.packed_bits not in (1, 2, 4, 8) or stored.dtype != np.uint8:
            return stored
        codes = unpack_codes(stored, self.packed_bits)
        shape = shape[::-1] if self.transposed else shape
        if stored.ndim == 3 and stored.size:
            return codes.reshape(len(stored), -1)[:, : shape[-1]]
        return codes.reshape(shape) if codes.size == math.prod(shape) else codes

    def in_pytorchs_form(self, stored: np.ndarray) -> np.ndarray:
        """The unpacked tensor, transposed back and with its halves added."""
        stored = stored.T if self.transposed else stored
        if self.halved and stored.ndim > 2 and stored.shape[2] % 2 == 0:
            return stored[:, :, ::2].astype(np.int32) + stored[:, :, 1::2]
        return stored


@dataclass(frozen=True)
class EncodedEntry:
    """A weight in a small stored form, and how its values follow from the file's tensors."""

    name: str
    # An initializer's name, or `[operator, attributes, *operands]` with operands of this same form.
    recipe: Any

    def decoding(self, graph: ir.Graph) -> Decoding | None:
        """From the tensors as they are now. None if one is gone."""

        def read(recipe: Any) -> Decoding:
            if isinstance(recipe, str):
                tensor: Any = graph.initializers[recipe].const_value
                return Stored(recipe, tensor.numpy())
            op, attributes, *operands = recipe
            return Step(op, tuple(map(read, operands)), attributes)

        try:
            return read(self.recipe)
        except KeyError:
            return None


@dataclass
class Manifest:
    activations: list[ActivationEntry] = field(default_factory=list)
    weights: list[WeightEntry] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    # The option of `export_quantized`, on which it depends what counts as one quantizer.
    exact: bool = False
    target: str = "onnxruntime"
    encoded: list[EncodedEntry] = field(default_factory=list)

    def write(self, model: ir.Model) -> None:
        """Store this in `model`, with a digest of each constant as it stands."""
        self.digests = digest_constants(model)
        data = {
            "version": VERSION,
            "activations": [vars(entry) for entry in self.activations],
            "weights": [vars(entry) | {"grid": entry.grid.brief()} for entry in self.weights],
            "encoded": [vars(entry) for entry in self.encoded],
            "digests": self.digests,
            "exact": self.exact,
            "target": self.target,
        }
        model.metadata_props[KEY] = json.dumps(data, separators=(",", ":"), default=_to_json)

    @classmethod
    def read(cls, model: ir.Model) -> "Manifest | None":
        if KEY not in model.metadata_props:
            return None
        try:
            data = json.loads(model.metadata_props[KEY])
            if data["version"] > VERSION:
                raise QonnxError(
                    f"The file's metadata has format version {data['version']}, but this release "
                    f"reads up to {VERSION}. Upgrade qonnx-toolchain."
                )
            return cls(
                [ActivationEntry(**_from_json(entry)) for entry in data["activations"]],
                [
                    WeightEntry(**_from_json(entry, "multiplier", "shift"))
                    for entry in data["weights"]
                ],
                dict(data["digests"]),
                bool(data["exact"]),
                str(data.get("target", cls.target)),
                [
                    EncodedEntry(str(each["name"]), each["recipe"])
                    for each in data.get("encoded", ())
                ],
            )
        except MALFORMED as error:
            raise QonnxError(
                f"The file's '{KEY}' metadata is corrupt ({brief(error)}). Export it again."
            ) from error


def digest_constants(model: ir.Model) -> dict[str, str]:
    tensors = ((name, value.const_value) for name, value in model.graph.initializers.items())
    return {name: digest(tensor) for name, tensor in tensors if tensor is not None}


def digest(tensor: ir.TensorProtocol) -> str:
    hashed = hashlib.sha256(f"{int(tensor.dtype)}{list(tensor.shape.numpy())}".encode())
    for piece in pieces(tensor):
        hashed.update(piece.data)
    return hashed.hexdigest()[:12]


def _to_json(value: Grid | np.ndarray) -> Any:
    if isinstance(value, Grid):
        return value.to_json()
    return value.flat[0].item() if (value == value.flat[0]).all() else value.tolist()


def _from_json(entry: dict[str, Any], *array_keys: str) -> dict[str, Any]:
    arrays: dict[str, Any] = {key: np.array(entry[key], np.int64) for key in array_keys}
    for key, kind in {"name": str, "tensor": str, "axis": int, "shift": int}.items():
        if key in entry and key not in arrays and type(entry[key]) is not kind:
            raise TypeError(f"its {key} is no {kind.__name__}")
    grid = entry["grid"] and Grid.from_json(entry["grid"])
    return {**entry, **arrays, "grid": grid}
