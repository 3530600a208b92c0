"""What a layer costs: the bits of its operands, and the bytes and the codes of its weight."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.manifest import Manifest, WeightEntry
from qonnx_core.formats.record import as_rows
from qonnx_core.graph.edits import constant, first_input
from qonnx_core.graph.layers import BLOCK_PRODUCT, WEIGHT_PLACES, Layer, rounds_in_blocks
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_core.scheme.packing import unpack_codes

_MOST_BINS = 16
_LARGEST_SAMPLE = 2**20


@dataclass(frozen=True)
class Footprint:
    input_bits: int
    weight_bits: int
    # As the file stores it, without its scales. It is 0 for a product of two activations.
    weight_bytes: int
    # The share of its weights at each code. More than 16 codes share 16 bins.
    histogram: tuple[float, ...]


class Footprints:
    """A file of ours says how many levels each grid has. In any other, the types say it."""

    def __init__(self, manifest: Manifest | None) -> None:
        manifest = manifest or Manifest()
        self._weights = {entry.tensor: entry for entry in manifest.weights}
        self._grids = {entry.tensor: entry.grid for entry in manifest.activations if entry.grid}

    def of(self, layer: Layer) -> Footprint:
        node = layer.node
        x_bits = 8 if rounds_in_blocks(node) else self._bits_of(first_input(layer.source or node))
        if (stored := _stored_weight(weight := weight_of(node))) is None:
            return Footprint(
                x_bits, self._bits_of(first_input(layer.weight) if layer.weight else weight), 0, ()
            )
        tensor, entry = stored[1], self._weights.get(stored[0])
        values, bits = tensor.numpy(), tensor.dtype.bitwidth
        if entry is not None:
            bits, span = entry.grid.max_code.bit_length(), (0, entry.grid.max_code + 1)
            values = _codes_of(entry, values)
        elif node.op_type == BLOCK_PRODUCT:
            bits = node.attributes.get_int("bits", 4)
            values, span = unpack_codes(values, bits), (0, 2**bits)
        elif tensor.dtype.is_integer():
            span = int(tensor.dtype.min), int(tensor.dtype.max) + 1
        else:
            span = None
        return Footprint(x_bits, bits, tensor.nbytes, _histogram(values, span))

    def _bits_of(self, codes: ir.Value) -> int:
        bits = codes.dtype.bitwidth if codes.dtype else 32
        value: ir.Value | None = codes if codes.dtype and codes.dtype.is_integer() else None
        while value is not None and value.name not in self._grids:
            value = _same_levels(value)
        return bits if value is None else self._grids[str(value.name)].max_code.bit_length()


def weight_of(node: ir.Node) -> ir.Value:
    weight = node.inputs[WEIGHT_PLACES.get(node.op_type, (1,))[0]]
    assert weight is not None
    return weight


def _same_levels(value: ir.Value) -> ir.Value | None:
    """The tensor that it is made of, by a step that adds no level."""
    node = value.producer()
    if node is None or not (has_trait(node, Trait.POINTWISE) or has_trait(node, Trait.SELECTS)):
        return None
    computed = [x for x in node.inputs if x is not None and constant(x) is None]
    return (
        computed[0] if computed and (len(computed) == 1 or has_trait(node, Trait.SELECTS)) else None
    )


def _stored_weight(value: ir.Value) -> tuple[str, ir.TensorProtocol] | None:
    """The largest constant that it is made of, with its name, unless it depends on an input."""
    pending, seen, constants = [value], {value}, []
    while pending:
        if (tensor := ir.convenience.get_const_tensor(value := pending.pop())) is not None:
            constants.append((str(value.name), tensor))
        elif (node := value.producer()) is None:
            return None
        else:
            pending += (new := {x for x in node.inputs if x is not None} - seen)
            seen |= new
    return max(constants, key=lambda each: (each[1].size, each[0]), default=None)


def _codes_of(entry: WeightEntry, stored: np.ndarray) -> np.ndarray:
    if entry.packed_bits:
        return unpack_codes(stored, entry.packed_bits).astype(np.int16) - entry.shift.min()
    columns = as_rows(entry.in_pytorchs_form(stored), entry.axis).T.astype(np.int32)
    return (columns - entry.shift.ravel()) // np.where(
        entry.multiplier, entry.multiplier, 1
    ).ravel()


def _histogram(values: np.ndarray, span: tuple[int, int] | None) -> tuple[float, ...]:
    # An odd stride meets every channel.
    sample = values.ravel()[:: values.size // _LARGEST_SAMPLE | 1].astype(np.float64)
    bins = min(span[1] - span[0], _MOST_BINS) if span else _MOST_BINS
    counts, _ = np.histogram(sample[np.isfinite(sample)], bins, span)
    return tuple((counts / max(counts.sum(), 1)).round(4).tolist())
