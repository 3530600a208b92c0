"""Put integer weights into the graph, each stored once, and list them for the manifest."""

import hashlib

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import Builder
from qonnx_runtime._manifest import Weight
from qonnx_torch._capture.quantizers import WeightQuantizer
from qonnx_torch._export.integer_weight import IntegerWeight


class WeightStore:
    def __init__(self) -> None:
        self.entries: list[Weight] = []
        self._stored: dict[tuple[object, ...], ir.Value] = {}

    def add(
        self,
        anchor: ir.Node,
        quantizer: WeightQuantizer,
        weight: IntegerWeight,
        transposed: bool = False,
        unsigned: bool = False,
    ) -> ir.Value:
        """The float values of `weight`, computed in front of `anchor`."""
        builder = Builder(anchor, quantizer.name)
        dtype, zero_point = weight.container(unsigned)
        stored = (weight.values + zero_point).astype(dtype).reshape(quantizer.codes.shape)
        stored = np.asarray(stored.T if transposed else stored, order="C")
        key = dtype, stored.shape, hashlib.sha256(stored).digest()
        if key not in self._stored:
            self._stored[key] = builder.constant("codes", stored)
        codes = self._stored[key]
        shift = weight.shift + zero_point
        self.entries.append(
            Weight(
                quantizer.name,
                str(codes.name),
                quantizer.grid,
                weight.multiplier,
                shift,
                weight.axis,
                transposed,
            )
        )

        scale = squeezed(weight.scale.astype(np.float32))
        # Each DQ has a zero point of its own: some session options fail on a shared one.
        zero = builder.constant("zero_point", np.full(scale.shape, zero_point, dtype))
        axis = 1 - weight.axis if transposed else weight.axis
        inputs = [codes, builder.constant("scale", scale), zero]
        result = builder.node("DequantizeLinear", "DequantizeLinear", inputs, axis=axis)
        if weight.offset.any():
            offset = weight.along_axis(weight.offset, np.float32)
            offset = offset.reshape(()) if offset.size == 1 else offset.T if transposed else offset
            result = builder.node("Add", "Add", [result, builder.constant("offset", offset)])
        result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape(stored.shape)
        return result


def squeezed(array: np.ndarray) -> np.ndarray:
    return array.reshape(()) if array.size == 1 else array
