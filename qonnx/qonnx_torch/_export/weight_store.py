"""Put integer weights into the graph, each stored once, and list them for the manifest."""

import enum
import hashlib

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import Builder
from qonnx_runtime._manifest import Weight
from qonnx_torch._capture.quantizers import WeightQuantizer
from qonnx_torch._export.integer_weight import IntegerWeight


class Form(enum.Enum):
    DEQUANTIZE = enum.auto()
    # The same on unsigned codes, whose kernels are slower but cannot saturate.
    DEQUANTIZE_UNSIGNED = enum.auto()
    # Cast and Mul, which onnxruntime computes once at load and matches with no integer kernel.
    ARITHMETIC = enum.auto()
    # The integers themselves: signed if they fit, or unsigned.
    CODES = enum.auto()
    UNSIGNED = enum.auto()


class WeightStore:
    def __init__(self) -> None:
        self.entries: list[Weight] = []
        # Those that are stored as uint8 only because int8 could saturate.
        self.slowed: list[str] = []
        self._stored: dict[tuple[object, ...], ir.Value] = {}

    def add(
        self,
        anchor: ir.Node,
        quantizer: WeightQuantizer,
        weight: IntegerWeight,
        form: Form,
        transposed: bool = False,
    ) -> ir.Value:
        """`weight` in this form, computed in front of `anchor`."""
        builder = Builder(anchor, quantizer.name)
        dtype, zero_point = weight.container(
            unsigned=form in (Form.DEQUANTIZE_UNSIGNED, Form.UNSIGNED)
        )
        stored = (weight.stored_values + zero_point).astype(dtype)
        stored = stored if quantizer.codes.ndim else stored.reshape(())
        stored = np.asarray(stored.T if transposed else stored, order="C")
        result = self._once(builder, stored)
        shift = weight.shift + zero_point * (1 + weight.is_halved)
        mapping = weight.multiplier, shift, weight.axis, transposed, weight.is_halved
        self.entries.append(Weight(quantizer.name, str(result.name), quantizer.grid, *mapping))
        if form in (Form.CODES, Form.UNSIGNED):
            return result

        def apply(op_type: str, role: str, array: np.ndarray) -> ir.Value:
            array = squeezed(weight.along_axis(array, np.float32))
            operand = builder.constant(role, array.T if transposed else array)
            return builder.node(op_type, op_type, [result, operand])

        if form is Form.ARITHMETIC:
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
        result = self._once(builder, quantizer.codes.astype(dtype, order="C"))
        mapping = np.array([1]), np.array([0]), 0, False, False
        self.entries.append(Weight(quantizer.name, str(result.name), quantizer.grid, *mapping))
        return result

    def _once(self, builder: Builder, stored: np.ndarray) -> ir.Value:
        key = (
            stored.dtype,
            stored.shape,
            hashlib.sha256(stored.ravel().view(np.uint8).data).digest(),
        )
        if key not in self._stored:
            self._stored[key] = builder.constant("codes", stored)
        return self._stored[key]


def squeezed(array: np.ndarray) -> np.ndarray:
    return array.reshape(()) if array.size == 1 else array
