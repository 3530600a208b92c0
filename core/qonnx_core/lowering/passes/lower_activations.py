"""Write each quantizer of activations as Q and DQ nodes, or as a call of a PACT function.

What Q and DQ cannot give to the last bit stays around them, as the user wrote it.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, replace
from qonnx_core.graph.functions import DOMAIN
from qonnx_core.lowering.hazards import would_be_miscompiled
from qonnx_core.lowering.passes.base import LoweringPass
from qonnx_core.lowering.placeholders import (
    ActivationPlaceholder,
    placeholders,
)
from qonnx_core.lowering.terms import write_term
from qonnx_core.lowering.writer import Writer, WrittenQuantizer
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.quantizers import WeightQuantizer
from qonnx_core.scheme.term import LEVEL, X


class LowerActivations(LoweringPass):
    """Afterwards `written` has each of the model's own quantizers, and where its codes are."""

    def __init__(self, writer: Writer, exact: bool) -> None:
        self._writer, self._exact = writer, exact
        self.written: list[tuple[ActivationPlaceholder, WrittenQuantizer]] = []

    def requires(self, model: ir.Model) -> None:
        self.require_level_forms(model)
        # Layers look for the placeholders around them.
        self.require_lowered(model, WeightQuantizer)

    def apply(self, graph: ir.Graph) -> None:
        found = [
            (node, placeholder, self._exact or would_be_miscompiled(node))
            for node, placeholder in placeholders(graph, ActivationPlaceholder)
        ]
        for node, placeholder, at_risk in found:
            written = _Quantizer(node, placeholder, at_risk).write(self._writer)
            if not placeholder.is_repeat:
                self.written.append((placeholder, written))

    def ensures(self, model: ir.Model) -> None:
        self.require_lowered(model, ActivationPlaceholder)


class _Quantizer:
    def __init__(self, node: ir.Node, placeholder: ActivationPlaceholder, at_risk: bool) -> None:
        self._node, self._placeholder, self._at_risk = node, placeholder, at_risk
        self._builder = Builder(node, placeholder.name)
        self._shape = first_input(node).shape
        self._rank = 0 if self._shape is None else len(self._shape)
        self._entry, self._exit = placeholder.grid, placeholder.grid
        self._head, self._tail, self._inner_axes = X, LEVEL, 0
        if (own := placeholder.arithmetic) is not None:
            self._inner_axes = self._rank - 1 - (own.axis or 0)
            if not placeholder.is_fused:
                self._head, self._entry = own.head, own.entry
            if placeholder.keeps_bits and own.tail is not None:
                # A fused layer gives no float result for `x + (q - x)` to read.
                tail = own.tail.idealized() if placeholder.is_fused else own.tail
                self._tail, self._exit = tail.as_written(), own.exit

    def write(self, writer: Writer) -> WrittenQuantizer:
        source, placeholder = first_input(self._node), self._placeholder
        x = write_term(self._builder, self._head, {X: source}, self._inner_axes)
        x.shape = self._shape
        writer.require_grid(placeholder.name, placeholder.grid)
        written = writer.write_quantizer(self._builder, x, placeholder, self._entry, self._exit)
        if written is None:
            written = self._pair(x)
        elif isinstance(written.codes, ir.Value):
            written.codes.shape = self._shape
        written.levels.type, written.levels.shape = source.type, source.shape
        given = {X: source, LEVEL: written.levels}
        result = write_term(self._builder, self._tail, given, self._inner_axes)
        replace(self._node.outputs[0], result)
        return written

    def _pair(self, x: ir.Value) -> WrittenQuantizer:
        placeholder, entry = self._placeholder, self._entry
        if entry.rounding is not Rounding.HALF_EVEN and not placeholder.is_fused:
            return self._pact(x, entry)
        if placeholder.is_pact and (entry.max_code > 255 or self._exit.axis is not None):
            whole = self._node_of("Round", self._in_steps(self._from_offset(x)))
            one, least = np.ones((), np.float32), np.array(entry.qmin, np.float32)
            return self._pact(
                whole, Grid(one, least, Rounding.FLOOR, 0, entry.max_code, one, least)
            )
        inputs, bounds = self._quantize_inputs(x)
        if placeholder.is_pact:
            return self._call("PACTNearest", [*inputs, *self._code_bounds(bounds)])
        codes = self._node_of("QuantizeLinear", *inputs)
        codes.type, codes.shape = inputs[2].type, self._shape
        if bounds != (0, np.iinfo(entry.code_type).max):
            codes = self._node_of("Clip", codes, *self._code_bounds(bounds))
            codes.type, codes.shape = inputs[2].type, self._shape
        *inputs, offset = self._level_inputs()
        levels = self._node_of("DequantizeLinear", codes, *inputs, axis=self._exit.axis)
        if placeholder.has_zero_point or not self._exit.level_offset.any():
            return WrittenQuantizer(codes, levels)
        return WrittenQuantizer(codes, self._node_of("Add", levels, offset))

    def _pact(self, x: ir.Value, entry: Grid) -> WrittenQuantizer:
        assert entry.qmin == 0
        inputs = [
            x,
            self._parameter("low", entry, entry.offset),
            self._parameter("step", entry, entry.scale),
            self._builder.constant("zero", entry.code_type(0)),
        ]
        half = 0.5 if entry.rounding is Rounding.HALF_UP else 0.0
        axis = 1 if self._exit.axis is None else self._exit.axis
        return self._call("PACT", inputs, half=half, top=float(entry.max_code), axis=axis)

    def _call(self, function: str, inputs: list[ir.Value], **attributes: Any) -> WrittenQuantizer:
        inputs = inputs + self._level_inputs()
        levels = self._builder.node("output", function, inputs, DOMAIN, **attributes)
        call = levels.producer()
        assert call is not None
        call.name = self._placeholder.name
        return WrittenQuantizer(call, levels)

    def _quantize_inputs(self, x: ir.Value) -> tuple[list[ir.Value], tuple[int, int]]:
        """The inputs of the Q, and the bounds that its codes still need."""
        placeholder, entry, constant = self._placeholder, self._entry, self._builder.constant
        scale, full = entry.scale, (0, int(np.iinfo(entry.code_type).max))
        bounds = placeholder.code_range or (0, entry.max_code)
        # onnxruntime clips no 16-bit integers.
        clips_floats = entry.max_code > 255 and bounds != full
        if not placeholder.is_fused:
            x = self._from_offset(x)
            if self._at_risk or clips_floats or entry.axis is not None:
                # The same arithmetic, but no pattern of the optimizer's matches it.
                x = self._node_of("Round", x) if (scale == 1).all() else self._in_steps(x)
                scale = np.ones((), np.float32)
        if clips_floats:
            limits = [constant("limit", np.float32(bound + entry.qmin)) for bound in bounds]
            x, bounds = self._node_of("Clip", x, *limits), full
        zero_point = np.array(
            placeholder.input_zero_point if placeholder.is_fused else -entry.qmin, entry.code_type
        )
        return [x, constant("step", scale), constant("shift", zero_point)], bounds

    def _from_offset(self, x: ir.Value) -> ir.Value:
        entry = self._entry
        if not entry.offset.any():
            return x
        return self._node_of("Sub", x, self._parameter("low", entry, entry.offset))

    def _in_steps(self, x: ir.Value) -> ir.Value:
        return self._node_of("Div", x, self._parameter("step", self._entry, self._entry.scale))

    def _code_bounds(self, bounds: tuple[int, int]) -> list[ir.Value]:
        roles = zip(("bottom", "top"), bounds, strict=True)
        return [self._builder.constant(role, np.uint8(bound)) for role, bound in roles]

    def _level_inputs(self) -> list[ir.Value]:
        grid = self._exit
        zero_point, offset = -grid.qmin, grid.level_offset
        if self._placeholder.has_zero_point:
            assert grid.zero_point is not None
            zero_point, offset = grid.zero_point, 0 * offset
        zero_points = np.full(grid.level_scale.shape, zero_point, grid.code_type)
        return [
            self._builder.constant("scale", grid.level_scale),
            self._builder.constant("zero_point", zero_points),
            self._parameter("offset", grid, offset),
        ]

    def _parameter(self, role: str, grid: Grid, array: np.ndarray) -> ir.Value:
        shaped = grid.along_axis(array, self._rank) if array.any() else np.float32(0)
        return self._builder.constant(role, shaped)

    def _node_of(self, op_type: str, *inputs: ir.Value, axis: int | None = None) -> ir.Value:
        return self._builder.node(op_type, op_type, inputs, axis=axis)
