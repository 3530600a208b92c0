"""Write each quantizer of activations as Q and DQ nodes, or as a call of a PACT function."""

import numpy as np
import onnx_ir as ir

from qonnx_runtime._graph import Builder, first_input, replace
from qonnx_runtime._grid import Grid, Rounding
from qonnx_torch._export.hazards import would_be_miscompiled
from qonnx_torch._export.marks import Activation, marks
from qonnx_torch._onnx_functions import CODES, DOMAIN

# A tensor of codes: a value of the graph, or a function call that has it inside.
Codes = ir.Value | ir.Node


def lower_activations(graph: ir.Graph) -> list[tuple[Activation, Codes]]:
    lowered = []
    found = [(node, mark, would_be_miscompiled(node)) for node, mark in marks(graph, Activation)]
    for node, mark, at_risk in found:
        builder, x = Builder(node, mark.name), first_input(node)
        codes: Codes
        if mark.is_pact and mark.is_fused:
            result = _fused_pact(builder, x, mark)
        elif mark.grid.rounding is not Rounding.HALF_EVEN and not mark.is_fused:
            result = _pact(builder, x, mark)
        else:
            codes = _quantize(builder, x, mark, at_risk)
            result = _dequantize(builder, codes, mark, _rank(x, mark.grid))
        if (call := result.producer()) is not None and call.domain == DOMAIN.domain:
            codes, call.name = call, mark.name
        replace(node.outputs[0], result)
        if not mark.is_repeat:
            lowered.append((mark, codes))
    return lowered


def tensor_name(codes: Codes) -> str:
    """Its name once the functions are inlined."""
    return f"{codes.name}/{CODES}" if isinstance(codes, ir.Node) else str(codes.name)


def _level_inputs(builder: Builder, mark: Activation, rank: int) -> list[ir.Value]:
    grid = mark.grid
    zero_point, offset = -grid.qmin, grid.along_axis(grid.level_offset, rank)
    if mark.has_zero_point:
        assert grid.zero_point is not None
        zero_point, offset = grid.zero_point, np.zeros((), np.float32)
    return [
        builder.constant("scale", grid.level_scale),
        builder.constant("zero_point", np.full(grid.scale.shape, zero_point, grid.code_type)),
        builder.constant("offset", offset if offset.any() else np.float32(0)),
    ]


def _pact(builder: Builder, x: ir.Value, mark: Activation) -> ir.Value:
    grid, rank = mark.grid, _rank(x, mark.grid)
    assert grid.qmin == 0
    low = grid.along_axis(grid.offset, rank) if grid.offset.any() else np.float32(0)
    inputs = [
        builder.constant("low", low),
        builder.constant("step", grid.along_axis(grid.scale, rank)),
    ]
    inputs.append(builder.constant("zero", grid.code_type(0)))
    return builder.node(
        "output",
        "PACT",
        [x, *inputs, *_level_inputs(builder, mark, rank)],
        DOMAIN.domain,
        half=0.5 if grid.rounding is Rounding.HALF_UP else 0.0,
        top=float(grid.top),
        axis=1 if grid.axis is None else grid.axis,
    )


def _fused_pact(builder: Builder, x: ir.Value, mark: Activation) -> ir.Value:
    bottom, top = mark.code_range or (0, mark.grid.top)
    codes = {"shift": mark.input_zero_point, "bottom": bottom, "top": top}
    inputs = [builder.constant("step", mark.grid.scale)]
    inputs += [builder.constant(role, np.array(code, np.uint8)) for role, code in codes.items()]
    inputs += _level_inputs(builder, mark, 0)
    return builder.node("output", "PACTFused", [x, *inputs], DOMAIN.domain)


def _quantize(builder: Builder, x: ir.Value, mark: Activation, at_risk: bool) -> ir.Value:
    grid, rank = mark.grid, _rank(x, mark.grid)
    scale, full = grid.scale, (0, np.iinfo(grid.code_type).max)
    bounds = mark.code_range or (0, grid.top)
    zero_point = mark.input_zero_point if mark.is_fused else -grid.qmin
    if grid.offset.any() and not mark.is_fused:
        low = builder.constant("low", grid.along_axis(grid.offset, rank))
        x = builder.node("Sub", "Sub", [x, low])
    # onnxruntime clips no 16-bit integers.
    clips_floats = grid.top > 255 and bounds != full
    if at_risk or clips_floats or grid.axis is not None:
        # The same arithmetic, but no pattern of the optimizer's matches it.
        x = builder.node("Div", "Div", [x, builder.constant("step", grid.along_axis(scale, rank))])
        scale = np.ones((), np.float32)
    if clips_floats:
        limits = [builder.constant("limit", np.float32(b + grid.qmin)) for b in bounds]
        x, bounds = builder.node("Clip", "Clip", [x, *limits]), full
    inputs = [
        x,
        builder.constant("step", scale),
        builder.constant("shift", np.array(zero_point, grid.code_type)),
    ]
    codes = builder.node("QuantizeLinear", "QuantizeLinear", inputs)
    codes.type, codes.shape = inputs[2].type, x.shape
    if bounds == full:
        return codes
    limits = [
        builder.constant(role, np.uint8(b))
        for role, b in zip(("bottom", "top"), bounds, strict=True)
    ]
    return builder.node("Clip", "Clip", [codes, *limits])


def _dequantize(builder: Builder, codes: ir.Value, mark: Activation, rank: int) -> ir.Value:
    grid = mark.grid
    *inputs, offset = _level_inputs(builder, mark, rank)
    result = builder.node("DequantizeLinear", "DequantizeLinear", [codes, *inputs], axis=grid.axis)
    if mark.has_zero_point or not grid.level_offset.any():
        return result
    return builder.node("Add", "Add", [result, offset])


def _rank(x: ir.Value, grid: Grid) -> int:
    assert x.shape is not None or grid.axis is None
    return 0 if x.shape is None else len(x.shape)
