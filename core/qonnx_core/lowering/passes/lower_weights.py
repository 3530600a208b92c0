"""Store as integers the quantized constants that no layer has taken.

One that may go straight into another quantizer keeps its last bits.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, is_op, replace
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.opsets import FIRST_OPSET_WITH_4_BITS
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import placeholders
from qonnx_core.lowering.weight_store import Form, WeightStore
from qonnx_core.scheme.quantizers import WeightQuantizer


class LowerWeights(LoweringPass):
    def __init__(self, store: WeightStore, opset: int, exact: bool) -> None:
        self._store, self._opset, self._exact = store, opset, exact

    def apply(self, graph: ir.Graph) -> None:
        for node, quantizer in placeholders(graph, WeightQuantizer):
            builder = Builder(node, quantizer.name)
            if quantizer.grid.block:
                result = _in_blocks(builder, quantizer, self._store, self._opset)
                if any(is_op(r, "MatMul", "Gemm") for r in node.outputs[0].consumers()):
                    # onnxruntime would fuse the two into MatMulNBits, which quantizes the input.
                    result = builder.node("Sum", "Sum", [result])
            else:
                result = _as_dequantized(builder, quantizer, self._store) or _as_scaled(
                    node, quantizer, self._store, self._exact or not _only_feeds_layers(node)
                )
            replace(node.outputs[0], result)

    def ensures(self, model: ir.Model) -> None:
        self.require_lowered(model, WeightQuantizer)


def _as_dequantized(
    builder: Builder, quantizer: WeightQuantizer, store: WeightStore
) -> ir.Value | None:
    """`(codes - zero_point) * scale`, if the grid has that form and it gives the model's bits."""
    grid = quantizer.grid
    if grid.code_offset is None:
        return None
    # Some of PyTorch's operators compute this in float64.
    for dtype in (np.float32, np.float64):
        scale, zero_point = (
            grid.along_axis(array, quantizer.codes.ndim).astype(dtype)
            for array in (grid.level_scale, grid.code_offset)
        )
        if (((quantizer.codes - zero_point) * scale).astype(np.float32) == quantizer.values).all():
            result = store.add_codes(builder, quantizer, quantizer.codes.dtype)
            result = builder.node("Cast", "Cast", [result], to=ir.DataType.from_numpy(scale.dtype))
            result = builder.node(
                "Sub", "Sub", [result, builder.constant("zero_point", zero_point)]
            )
            result = builder.node("Mul", "Mul", [result, builder.constant("scale", scale)])
            return builder.node("Cast", "Cast", [result], to=ir.DataType.FLOAT)
    return None


def _in_blocks(
    builder: Builder, quantizer: WeightQuantizer, store: WeightStore, opset: int
) -> ir.Value:
    grid, writer = quantizer.grid, store.writer
    assert grid.code_offset is not None
    writer.require_grid(quantizer.name, grid)
    bits = 8 if grid.max_code >= 16 else 4
    has_short_block = bool(quantizer.codes.shape[grid.axis or 0] % grid.block)
    if opset < FIRST_OPSET_WITH_4_BITS or not writer.dequantizes_blocks(bits, has_short_block):
        return _blocks_as_arithmetic(builder, quantizer, store)
    narrow = (ir.DataType.UINT8 if bits == 8 else ir.DataType.UINT4).numpy()
    inputs = [
        store.add_codes(builder, quantizer, narrow),
        builder.constant("scale", grid.level_scale),
        builder.constant("zero_point", grid.code_offset.astype(np.uint8).astype(narrow)),
    ]
    op_type = "DequantizeLinear"
    return builder.node(op_type, op_type, inputs, axis=grid.axis, block_size=grid.block)


def _blocks_as_arithmetic(
    builder: Builder, quantizer: WeightQuantizer, store: WeightStore
) -> ir.Value:
    """What a DQ in blocks computes, in nodes that a runtime folds as it loads the file."""
    grid = quantizer.grid
    assert grid.axis is not None
    assert grid.code_offset is not None
    positions = np.arange(quantizer.codes.shape[grid.axis], dtype=np.int32)
    blocks = builder.constant("blocks", positions // np.int32(grid.block))

    def spread(role: str, array: np.ndarray) -> ir.Value:
        inputs = [builder.constant(role, array), blocks]
        return builder.node(f"{role}.Gather", "Gather", inputs, axis=grid.axis)

    def as_float(role: str, value: ir.Value) -> ir.Value:
        return builder.node(role, "Cast", [value], to=ir.DataType.FLOAT)

    codes = as_float("Cast", store.add_codes(builder, quantizer, np.dtype(np.uint8)))
    zero_point = as_float(
        "zero_point.Cast", spread("zero_point", grid.code_offset.astype(np.uint8))
    )
    steps = builder.node("Sub", "Sub", [codes, zero_point])
    return builder.node("Mul", "Mul", [steps, spread("scale", grid.level_scale)])


def _as_scaled(
    node: ir.Node, quantizer: WeightQuantizer, store: WeightStore, keeps_bits: bool
) -> ir.Value:
    """`k * scale + offset`, and with `keeps_bits` whatever that lacks of the model's values."""
    grid = dataclasses.replace(quantizer.grid, code_offset=None)
    weight = IntegerWeight.with_offset(grid, quantizer.codes, grid.axis or 0)
    result = store.add(node, quantizer, weight, Form.ARITHMETIC)
    builder = Builder(node, quantizer.name)
    if quantizer.is_half:
        for dtype in (ir.DataType.FLOAT16, ir.DataType.FLOAT):
            result = builder.node("Cast", "Cast", [result], to=dtype)
    elif keeps_bits and (rest := quantizer.values - grid.levels(quantizer.codes)).any():
        result = _add_rest(builder, result, rest)
    return result


def _only_feeds_layers(node: ir.Node) -> bool:
    """There the last bits are lost in the sums, and they would take more room than the codes."""
    return not node.outputs[0].is_graph_output() and all(
        is_op(reader, *FLOAT_LAYERS)
        or (is_op(reader, "Transpose", "Reshape") and _only_feeds_layers(reader))
        for reader in node.outputs[0].consumers()
    )


def _add_rest(builder: Builder, levels: ir.Value, rest: np.ndarray) -> ir.Value:
    """The model's own rounding errors are a few ulp, which bfloat16 mostly holds."""
    narrow = rest.astype(ir.DataType.BFLOAT16.numpy())
    if (narrow.astype(np.float32) == rest).all():
        stored = builder.constant("rest", narrow)
        value = builder.node("rest.Cast", "Cast", [stored], to=ir.DataType.FLOAT)
    else:
        value = builder.constant("rest", rest)
    return builder.node("rest.Add", "Add", [levels, value])
