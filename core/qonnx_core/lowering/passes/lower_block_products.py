"""Write a product of inputs and weights that are both rounded in blocks as one MatMulNBits.

Standard operators can say the same, but no runtime runs them in integers.
"""

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    first_input,
    is_op,
    only_use,
    operand,
    remove_if_unused,
    replace,
)
from qonnx_core.graph.layers import BLOCK_PRODUCT, INTEGER_LEVEL, match_layer
from qonnx_core.graph.traits import MICROSOFT
from qonnx_core.lowering.block_rounding import from_blocks, write_block_rounding
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import BlockInput, get_placeholder, placeholders
from qonnx_core.lowering.weight_store import PackedBlocks, WeightStore
from qonnx_core.scheme.blocks import BLOCK_SIZES
from qonnx_core.scheme.packing import bit_shifts
from qonnx_core.scheme.quantizers import WeightQuantizer


class LowerBlockProducts(LoweringPass):
    """Afterwards `codes` has each quantizer's name, and its codes or the node that hides them."""

    def __init__(self, store: WeightStore | None, opset: int) -> None:
        """Without a store, each quantizer is spelled out, and its layer runs in float."""
        self._store, self._opset = store, opset
        self.codes: list[tuple[str, ir.Value | ir.Node]] = []

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        result = super().call(model)
        if any(node.domain == MICROSOFT for node in model.graph.all_nodes()):
            model.opset_imports.setdefault(MICROSOFT, 1)
        return result

    def apply(self, graph: ir.Graph) -> None:
        has_products = False
        for node, placeholder in placeholders(graph, BlockInput):
            codes: ir.Value | ir.Node | None = self._product(node, placeholder)
            has_products |= codes is not None
            if codes is None:
                builder, sizes = (
                    Builder(node, placeholder.name),
                    (placeholder.width, placeholder.block),
                )
                codes, levels = write_block_rounding(
                    builder, first_input(node), *sizes, self._opset
                )
                replace(node.outputs[0], levels)
            self.codes += [(placeholder.name, codes)] * placeholder.is_recorded
        for node, weight in placeholders(graph, WeightQuantizer) if has_products else ():
            reader = only_use(node.outputs[0])
            is_lookup = reader and is_op(reader, "Gather") and not reader.attributes.get_int("axis")
            if self._store and reader and is_lookup and _can_pack(weight, channel_axis=0):
                _look_up(
                    reader, self._store.add_blocks(Builder(node, weight.name), weight), self._opset
                )

    def ensures(self, model: ir.Model) -> None:
        self.require_lowered(model, BlockInput)

    def _product(self, rounding: ir.Node, placeholder: BlockInput) -> ir.Node | None:
        node = only_use(rounding.outputs[0])
        if not self._store or node is None or not is_op(node, "MatMul", "Gemm"):
            return None
        layer, get = match_layer(node), node.attributes
        assert layer is not None
        stored = first_input(layer.transpose) if layer.transpose else node.inputs[1]
        weight = None if stored is None else get_placeholder(stored.producer(), WeightQuantizer)
        is_plain = {get.get_float("alpha", 1), get.get_float("beta", 1)} == {1}
        if weight is None or not is_plain or get.get_int("transA"):
            return None
        if weight.grid.block != placeholder.block or not _can_pack(weight, layer.channel_axis):
            return None
        packed = self._store.add_blocks(Builder(node, weight.name), weight)
        builder = Builder(node, str(node.name))
        inputs = [first_input(rounding), packed.codes, packed.scales]
        if packed.bits == 4:
            # Without them, onnxruntime on Arm rounds the input with one scale for each row.
            channels, blocks = weight.grid.scale.shape[:: 1 - 2 * layer.channel_axis]
            middles = np.full((channels, -(-blocks // 2)), 0x88, np.uint8)
            inputs.append(builder.constant("zero_point", middles))
        result = builder.node(
            BLOCK_PRODUCT,
            BLOCK_PRODUCT,
            inputs,
            MICROSOFT,
            K=packed.width,
            N=weight.codes.shape[layer.channel_axis],
            bits=packed.bits,
            block_size=packed.block,
            accuracy_level=INTEGER_LEVEL,
        )
        product = result.producer()
        assert product is not None
        product.name = node.name
        if (bias := operand(node, 2)) is not None:
            result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
            result = builder.node("bias", "Add", [result, bias])
        replace(node.outputs[0], result)
        remove_if_unused(rounding)
        return product


def _can_pack(weight: WeightQuantizer, channel_axis: int) -> bool:
    grid = weight.grid
    is_in_rows = weight.codes.ndim == 2 and grid.axis == 1 - channel_axis
    is_symmetric = (
        grid.code_offset is not None and (grid.code_offset * 2 == grid.max_code + 1).all()
    )
    return is_in_rows and grid.block in BLOCK_SIZES and grid.max_code < 256 and bool(is_symmetric)


def _look_up(gather: ir.Node, packed: PackedBlocks, opset: int) -> None:
    """An embedding reads the bytes of the head that is tied to it, so the file has them once."""
    builder = Builder(gather, str(gather.name))
    op, indices = builder.op, gather.inputs[1]
    codes = op("Gather", packed.codes, indices)
    if packed.bits == 4:
        halves = op("BitShift", op("Reshape", codes, [-1, 1]), bit_shifts(4), direction="RIGHT")
        codes = op("Mod", halves, np.uint8(16))
    blocks = op("Cast", op("Reshape", codes, [-1, packed.block]), to=ir.DataType.FLOAT)
    scales = op("Reshape", op("Gather", packed.scales, indices), [-1, 1])
    levels = op("Mul", op("Sub", blocks, np.float32(2 ** (packed.bits - 1))), scales)
    shape = op("Concat", op("Shape", indices), [packed.width], axis=0)
    replace(
        gather.outputs[0], from_blocks(builder, levels, shape, packed.width, packed.block, opset)
    )
