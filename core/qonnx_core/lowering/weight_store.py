"""Put integer weights into the graph, each stored once, and list them for the manifest."""

import enum
import hashlib
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qonnx_core.formats.manifest import WeightEntry
from qonnx_core.graph.edits import Builder
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.writer import Writer
from qonnx_core.memory import return_free_memory
from qonnx_core.scheme.grid import Grid
from qonnx_core.scheme.packing import bit_shifts, pack_codes
from qonnx_core.scheme.quantizers import WeightQuantizer

_NIBBLE = ir.DataType.UINT4.numpy()
# Below this many codes, the nodes that unpack them take about as much room as they save.
_WORTH_PACKING = 4096
_ONE, _ZERO = np.array([1]), np.array([0])


class Form(enum.Enum):
    DEQUANTIZE = enum.auto()
    # The same on unsigned codes, whose kernels are slower but cannot saturate.
    DEQUANTIZE_UNSIGNED = enum.auto()
    # The same on int4, if the values fit.
    DEQUANTIZE_NIBBLES = enum.auto()
    # Cast and Mul, which onnxruntime computes once at load and matches with no integer kernel.
    ARITHMETIC = enum.auto()
    # The integers themselves: signed if they fit, or unsigned.
    CODES = enum.auto()
    UNSIGNED = enum.auto()


@dataclass(frozen=True)
class PackedBlocks:
    """A weight as MatMulNBits takes it: `codes` is [channels, blocks, bytes], around the middle."""

    codes: ir.Value
    scales: ir.Value
    bits: int
    block: int
    # Of a channel, without what fills its last block.
    width: int


class WeightStore:
    def __init__(self, writer: Writer, packs: bool | None) -> None:
        """`packs` is whether to pack weights of 4 bits or fewer; None packs the large ones."""
        self.writer, self._packs = writer, packs
        self.entries: list[WeightEntry] = []
        # Those that are stored as uint8 only because int8 could saturate.
        self.slowed: list[str] = []
        self._stored: dict[tuple[object, ...], ir.Value] = {}

    def needs_unsigned(
        self, quantizer: WeightQuantizer, weight: IntegerWeight, max_code: int
    ) -> bool:
        """Whether it could saturate on the target as int8, given input codes up to `max_code`."""
        if is_needed := self.writer.needs_unsigned(quantizer.name, weight, max_code):
            self.slowed.append(quantizer.name)
        return is_needed

    def add(
        self,
        anchor: ir.Node,
        quantizer: WeightQuantizer,
        weight: IntegerWeight,
        form: Form,
        transposed: bool = False,
    ) -> ir.Value:
        """`weight` in this form, computed in front of `anchor`."""
        self.writer.require_grid(quantizer.name, quantizer.grid)
        builder = Builder(anchor, quantizer.name)
        dtype, zero_point = weight.container(
            unsigned=form in (Form.DEQUANTIZE_UNSIGNED, Form.UNSIGNED)
        )
        if form is Form.DEQUANTIZE_NIBBLES and -8 <= weight.values.min() <= weight.values.max() < 8:
            dtype = ir.DataType.INT4.numpy().type
        stored = (weight.stored_values + zero_point).astype(dtype)
        stored = stored if quantizer.codes.ndim else stored.reshape(())
        stored = np.asarray(stored.T if transposed else stored, order="C")
        shift = weight.shift + zero_point * (1 + weight.is_split)
        entry = WeightEntry(
            quantizer.name,
            "",
            quantizer.grid,
            weight.multiplier,
            shift,
            weight.axis,
            transposed,
            weight.is_split,
        )
        result = self._packed(builder, entry, weight, stored) or self._once(builder, entry, stored)
        if form in (Form.CODES, Form.UNSIGNED):
            return result

        def apply(op_type: str, role: str, array: np.ndarray) -> ir.Value:
            array = squeezed(weight.along_axis(array, np.float32))
            operand = builder.constant(role, array.T if transposed else array)
            return builder.node(op_type, op_type, [result, operand])

        if form is Form.ARITHMETIC and self.writer.folds_weights:
            result = builder.node("Cast", "Cast", [result], to=ir.DataType.FLOAT)
            if zero_point:
                result = apply("Sub", "zero_point", np.array([zero_point]))
            result = apply("Mul", "scale", weight.scale)
        else:
            scale = squeezed(weight.scale.astype(np.float32))
            # Each DQ has a zero point of its own: some session options fail on a shared one.
            zero = builder.constant("zero_point", np.full(scale.shape, zero_point, dtype))
            axis = 1 - weight.axis if transposed else weight.axis
            inputs = [result, builder.constant("scale", scale), zero]
            result = builder.node("DequantizeLinear", "DequantizeLinear", inputs, axis=axis)
        if weight.offset.any():
            result = apply("Add", "offset", weight.offset)
        result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape(stored.shape)
        return result

    def add_codes(self, builder: Builder, quantizer: WeightQuantizer, dtype: np.dtype) -> ir.Value:
        """Its codes as they are."""
        if self._is_packed(quantizer.grid, quantizer.codes):
            dtype = _NIBBLE
        entry = WeightEntry(quantizer.name, "", quantizer.grid, _ONE, _ZERO, 0, False, False)
        return self._once(builder, entry, quantizer.codes.astype(dtype, order="C"))

    def add_blocks(self, builder: Builder, quantizer: WeightQuantizer) -> PackedBlocks:
        """For a symmetric grid in blocks."""
        grid, is_flipped = quantizer.grid, quantizer.grid.axis == 0
        codes, scales = (x.T if is_flipped else x for x in (quantizer.codes, grid.level_scale))
        bits = 4 if grid.max_code < 16 else 8
        middle, (channels, width) = 2 ** (bits - 1), codes.shape
        shift = middle - (grid.max_code + 1) // 2
        rows = np.full((channels, width + -width % grid.block), middle, np.uint8)
        rows[:, :width] = codes + np.uint8(shift)
        packed = pack_codes(rows, bits).reshape(channels, scales.shape[1], -1)
        entry = WeightEntry(
            quantizer.name, "", grid, _ONE, np.array([shift]), 0, is_flipped, False, bits
        )
        if (key := _key(scales)) not in self._stored:
            self._stored[key] = builder.constant("scale", scales)
        stored = self._once(builder, entry, packed)
        return PackedBlocks(stored, self._stored[key], bits, grid.block, width)

    def _packed(
        self, builder: Builder, entry: WeightEntry, weight: IntegerWeight, stored: np.ndarray
    ) -> ir.Value | None:
        """Several codes to a byte, and nodes that make `stored` of them. Runtimes fold those."""
        if not self._is_packed(entry.grid, stored) or entry.halved or not stored.ndim:
            return None
        codes, multiplier, shift = (
            array.T if entry.transposed else array
            for array in (
                weight.codes,
                *(weight.along_axis(a, np.int32) for a in (entry.multiplier, entry.shift)),
            )
        )
        # A channel that was coarsened for its bias no longer follows its codes.
        if not np.array_equal(codes * multiplier + shift, stored):
            return None
        plain = replace(entry, multiplier=_ONE, shift=_ZERO)
        result = self._narrowest(builder, plain, codes)
        result = builder.node("Unpack", "Cast", [result], to=ir.DataType.INT32)
        for op_type, role, array in (("Mul", "multiplier", multiplier), ("Add", "shift", shift)):
            result = builder.node(
                op_type, op_type, [result, builder.constant(role, squeezed(array))]
            )
        result = builder.node("Narrow", "Cast", [result], to=ir.DataType.from_numpy(stored.dtype))
        result.type = ir.TensorType(ir.DataType.from_numpy(stored.dtype))
        return result

    def _is_packed(self, grid: Grid, codes: np.ndarray) -> bool:
        wanted = codes.size >= _WORTH_PACKING if self._packs is None else self._packs
        return wanted and grid.max_code < 16

    def _narrowest(self, builder: Builder, entry: WeightEntry, codes: np.ndarray) -> ir.Value:
        bits = max(entry.grid.max_code.bit_length(), 1)
        if bits > 2 or codes.size % (8 // bits):
            return self._once(builder, entry, codes.astype(_NIBBLE, order="C"))
        # ONNX has no narrower type before opset 25.
        packed = self._once(builder, replace(entry, packed_bits=bits), pack_codes(codes, bits))
        shifts, mask = builder.constant("bits", bit_shifts(bits)), np.uint8(2**bits - 1)
        shifted = builder.node("BitShift", "BitShift", [packed, shifts], direction="RIGHT")
        flat = builder.node("BitwiseAnd", "BitwiseAnd", [shifted, builder.constant("mask", mask)])
        shape = builder.constant("shape", np.array(codes.shape, np.int64))
        return builder.node("Reshape", "Reshape", [flat, shape])

    def _once(self, builder: Builder, entry: WeightEntry, stored: np.ndarray) -> ir.Value:
        """An embedding and the head that is tied to it are each other's transpose."""
        key, tied = _key(stored), None
        may_flip = (
            stored.ndim == 2
            and stored.dtype != _NIBBLE
            and not entry.packed_bits
            and self.writer.folds_weights
        )
        if (
            key not in self._stored
            and may_flip
            and any(k[0] == stored.shape[::-1] for k in self._stored)
        ):
            tied = self._stored.get(_key(stored.T))
        if tied is not None:
            self.entries.append(
                replace(entry, tensor=str(tied.name), transposed=not entry.transposed)
            )
            flipped = builder.node("Transpose", "Transpose", [tied], perm=[1, 0])
            flipped.type = tied.type
            return flipped
        if key not in self._stored:
            self._stored[key] = builder.constant("codes", stored)
            return_free_memory(stored.nbytes)
        self.entries.append(replace(entry, tensor=str(self._stored[key].name)))
        return self._stored[key]


def _key(array: np.ndarray) -> tuple[object, ...]:
    return array.shape, array.dtype, hashlib.sha256(array.ravel().view(np.uint8).data).digest()


def squeezed(array: np.ndarray) -> np.ndarray:
    return array.reshape(()) if array.size == 1 else array
