"""Qualcomm's NPUs, through onnxruntime's QNN provider: each operator stands between quantizers."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from qonnx_core.graph.bounds import weight_values
from qonnx_core.graph.edits import Builder, constant, first_input, is_op, producer
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_core.lowering.fillers import add_fillers, remove_fillers
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.ideal_grids import use_ideal_grids
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.layer_edits import float_bias, rewire
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    FunctionCall,
    activation_after,
    activation_before,
    placeholders,
)
from qonnx_core.lowering.weight_store import Form, WeightStore
from qonnx_core.lowering.writer import WrittenQuantizer
from qonnx_core.parity.jitter import CodeError
from qonnx_core.scheme.decoding import Decoding
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.targets import qnn_forms
from qonnx_core.targets.standard_qdq import StandardQdq
from qonnx_core.targets.target import code_type

_REFUSED = ("If", "Loop", "Scan", "NonZero", "DynamicQuantizeLinear", "LSTM", "GRU", "RNN")
# The NPU gives noise for a channel whose sums it has to scale by 2**-24 or less.
_LEAST_MULTIPLIER = 2.0**-22


class Qnn(StandardQdq):
    name = "qnn"
    provider, provider_package = "QNNExecutionProvider", "onnxruntime_qnn"
    remedy = "constant scales, one for each activation, and weights of at most 8 bits"
    needs_fixed_shapes = True
    needs_a_zero_weight = True
    rounds_every_result = True
    reads_packed_weights = False

    def require_layer(
        self, weight_bits: int, input_bits: int, is_dynamic: bool, has_fixed_range: bool
    ) -> None:
        if is_dynamic:
            raise self._cannot_have('a dynamic layer. Use the mode "static", and calibration data')
        if weight_bits > 8:
            raise self._cannot_have("weights of more than 8 bits. Use 8, with 16-bit activations")

    def require_grid(self, name: str, grid: Grid) -> None:
        if grid.block:
            raise self._cannot_have(f"weights in groups, as {name} has. Leave group_size out")

    def decodes(self, weight: Decoding) -> bool:
        return False

    def prepare(self, graph: ir.Graph, store: WeightStore, exact: bool) -> None:
        for node, call in placeholders(graph, FunctionCall):
            qnn_forms.as_one_operator(node, call.function)
        if not exact:
            use_ideal_grids(graph)

    def write_layer(self, layer: FoldedLayer, weight: IntegerWeight, store: WeightStore) -> bool:
        assert layer.quantized_weight is not None
        node = layer.node
        before, after = activation_before(first_input(node)), activation_after(layer.result)
        # At 16 bits, a finer bias is not needed, and a coarser weight would show.
        if before and after and after.grid.max_code <= 255 and node.op_type != "MatMul":
            if after.grid.max_code < 127:
                weight.refine(max_code=1)
            weight.make_room_for(layer.bias, float(before.grid.level_scale.min()))
        weight.coarsen(_LEAST_MULTIPLIER * _range_ratio(before, weight, after))
        form = Form.DEQUANTIZE_NIBBLES if is_op(node, "Conv") else Form.DEQUANTIZE
        stored = store.add(node, layer.quantized_weight, weight, form, layer.transposed)
        rewire(layer, stored, float_bias(layer))
        return True

    def write_quantizer(
        self,
        builder: Builder,
        x: ir.Value,
        placeholder: ActivationPlaceholder,
        entry: Grid,
        exit: Grid,
    ) -> WrittenQuantizer:
        """Q rounds to nearest, so another rounding becomes a shift, which a bias can take."""
        if (
            entry.axis is not None
            or exit.axis is not None
            or min(entry.scale, exit.level_scale) <= 0
        ):
            raise self._cannot_have(
                f"the quantizer {placeholder.name}, with a scale for each channel or a negative "
                "one. Give it a single positive scale"
            )
        zero = (
            exit.zero_point
            if exit.zero_point is not None
            else min(max(-entry.qmin, 0), entry.max_code)
        )
        scale, step = float(entry.scale), float(exit.level_scale)
        shift = float(entry.offset) + scale * (
            entry.qmin + zero + 0.5 * (entry.rounding is Rounding.FLOOR)
        )
        if abs(shift) > 2.0**-21 * scale * entry.max_code:
            x = builder.op("Sub", x, np.float32(shift))

        def rounded(x: ir.Value, scale: float) -> tuple[ir.Value, ir.Value]:
            numbers = {"scale": np.float32(scale), "zero_point": entry.code_type(zero)}
            parameters = [builder.constant(*each) for each in numbers.items()]
            codes = builder.op("QuantizeLinear", x, *parameters)
            codes.type = parameters[1].type
            return codes, builder.op("DequantizeLinear", codes, *parameters)

        codes, y = rounded(x, scale)
        widest = 0, np.iinfo(entry.code_type).max
        bounds = widest if placeholder.is_repeat else placeholder.code_range or (0, entry.max_code)
        # After a first pair, so that the operator before them keeps its width. The NPU would drop
        # the upper bound of a Clip there.
        for op_type, code, limit in zip(("Max", "Min"), bounds, widest, strict=True):
            if code != limit:
                level = np.float32(code - zero) * np.float32(scale)
                codes, y = rounded(builder.op(op_type, y, level), scale)
        if not np.isclose(step, scale, 2.0**-21, 0):
            _, y = rounded(builder.op("Mul", y, np.float32(step / scale)), step)
        if exit.zero_point is None:
            y = builder.op("Add", y, np.float32(exit.level_offset + (exit.qmin + zero) * step))
        return WrittenQuantizer(codes, y)

    def finish(self, model: ir.Model) -> None:
        for step in (qnn_forms.adapt, qnn_forms.prepare_for_fillers, add_fillers):
            common.RemoveUnusedNodesPass()(model)
            common.NameFixPass()(model)
            common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
            step(model)

    def code_error(self, quantize: ir.Node) -> CodeError:
        if (codes := quantize.outputs[0]).dtype != ir.DataType.UINT16:
            return CodeError()
        uses = (use for node in codes.consumers() for use in node.outputs[0].uses())
        if any(is_op(reader, "MatMul") and place == 1 for reader, place in uses):
            return CodeError(128)  # The provider cuts that operand to 8 bits.
        layer = producer(first_input(quantize), *FLOAT_LAYERS)
        if layer is None or weight_values(layer.inputs[1]) is None:
            return CodeError(2)
        if (shape := layer.outputs[0].shape) is None or not shape.is_static():
            return CodeError(16)
        # All codes of a channel move alike.
        channels, *pixels = shape.numpy()[-1 if is_op(layer, "MatMul") else 1 :]
        return CodeError(16, (channels, *[1] * len(pixels)))

    def as_simulated(self, model: ir.Model) -> ir.Model:
        remove_fillers((model := model.clone()).graph)
        common.RemoveUnusedNodesPass()(model)
        return model

    def broken_rules(self, node: ir.Node) -> Iterator[str]:
        if node.domain or is_op(node, *_REFUSED):
            yield f"it has no {node.op_type} on codes"
        if any(y.shape is not None and not y.shape.is_static() for y in node.outputs):
            yield "its shape is not fixed"
        if code_type(node) is not None:
            if constant(node.inputs[1]) is None:
                yield "its scale is computed"
        elif is_op(node, *FLOAT_LAYERS):
            if constant(node.inputs[1]) is not None:
                yield "its weight is in float"
            elif not all(producer(x, "DequantizeLinear") for x in node.inputs[:2]):
                yield "an operand is in float"
        elif is_op(node, "Clip") and producer(first_input(node), "QuantizeLinear"):
            yield "it is a Clip on codes"


def _range_ratio(
    before: ActivationPlaceholder | None, weight: IntegerWeight, after: ActivationPlaceholder | None
) -> float:
    """Of a layer's result to its input. A filler's range follows from the weight."""
    if before is None or after is None:
        return float((np.abs(weight.rows).sum(axis=1) * np.abs(weight.scale)).max())
    given, made = (
        np.abs(grid.level_scale).max() * np.iinfo(grid.code_type).max
        for grid in (before.grid, after.grid)
    )
    return float(made / given)
