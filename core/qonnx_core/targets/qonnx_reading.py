"""Turn a file in the QONNX dialect into standard ONNX that runs in integers."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from qonnx_core.errors import QonnxError, brief
from qonnx_core.graph.edits import Builder, constant, first_input, operand, replace, scalar
from qonnx_core.lowering.folded_layer import FoldedLayer
from qonnx_core.lowering.integer_layers import write_integer_layer
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.pipeline import LoweringOptions, lower
from qonnx_core.lowering.placeholders import DOMAIN, ActivationPlaceholder, set_placeholder
from qonnx_core.lowering.weight_store import WeightStore
from qonnx_core.lowering.writer import WrittenQuantizer
from qonnx_core.scheme.grid import Grid, Rounding
from qonnx_core.scheme.quantizers import WeightQuantizer
from qonnx_core.targets.onnxruntime import AnyCpu
from qonnx_core.targets.quant_nodes import DOMAINS, MODES, NAME, Range, infer_shapes

# The first with 16-bit codes.
_FIRST_OPSET = 21
# From a standard operator and its operands to its result, in NumPy or in the graph.
Op = Callable[..., Any]
_NUMPY: dict[str, Op] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide},
    **{"Max": np.maximum, "Min": np.minimum, "Abs": np.abs, "Sign": np.sign},
    **{"Round": np.rint, "Floor": np.floor, "Ceil": np.ceil},
    **{"GreaterOrEqual": np.greater_equal, "Where": np.where},
}
_HALF, _ONE, _ZERO = np.float32(0.5), np.float32(1), np.float32(0)
# The modes that round a magnitude: the operator, and what is added before it.
_OF_MAGNITUDES = {
    "UP": ("Ceil", _ZERO),
    "DOWN": ("Floor", _ZERO),
    "HALF_UP": ("Floor", _HALF),
    "HALF_DOWN": ("Ceil", -_HALF),
}
_DIRECT = {"ROUND": "Round", "HALF_EVEN": "Round", "FLOOR": "Floor", "CEIL": "Ceil"}


def is_qonnx(model: ir.Model) -> bool:
    return any(node.domain in DOMAINS for node in model.graph)


def as_standard(model: ir.Model) -> ir.Model:
    """Any other file is returned as it is. Each quantizer takes the name of its node."""
    if not is_qonnx(model):
        return model
    model = _at_first_opset(model.clone())
    graph = model.graph
    # Brevitas lists each weight as an input too.
    common.RemoveInitializersFromInputsPass()(model)
    common.NameFixPass()(model)
    inputs, outputs = ([str(v.name) for v in side] for side in (graph.inputs, graph.outputs))
    infer_shapes(model)
    for node in [node for node in graph if node.domain in DOMAINS]:
        _read(node)
    model.opset_imports[DOMAIN] = 1
    options = LoweringOptions(writer=_SameCodes(), opset=model.opset_imports[""])
    return lower(model, inputs, outputs, options, _no_function).model


def _no_function(name: str) -> NoReturn:
    raise LookupError(f"A QONNX file never calls {name}.")


def _at_first_opset(model: ir.Model) -> ir.Model:
    # Many files list no opset for these nodes.
    model.opset_imports.update(
        {n.domain: 1 for n in model.graph if n.domain not in model.opset_imports}
    )
    if model.opset_imports[""] >= _FIRST_OPSET:
        return model
    try:
        return ir.from_proto(
            onnx.version_converter.convert_version(ir.to_proto(model), _FIRST_OPSET)
        )
    except Exception as error:
        raise QonnxError(
            f"The QONNX file cannot be brought to opset {_FIRST_OPSET} ({brief(error)}). Export it "
            "again at that opset."
        ) from error


def _read(node: ir.Node) -> None:
    counts = {"Quant": (4,), "IntQuant": (4,), "BipolarQuant": (2,), "Trunc": (5, 6)}
    if len(node.inputs) not in counts.get(node.op_type, ()) or None in node.inputs:
        _refuse(node, f"only {', '.join(counts)} nodes with all their inputs can be read")
    x, name, builder = first_input(node), str(node.name), Builder(node, str(node.name))
    arrays = [constant(value) for value in node.inputs]
    if (scale := arrays[1]) is not None and not (np.isfinite(scale) & (scale != 0)).all():
        _refuse(node, "its scale is zero or not finite")
    grid = _grid(node) if x.dtype == ir.DataType.FLOAT else None
    if all(array is not None for array in arrays):
        values = np.asarray(_levels(node, lambda op, *a: _NUMPY[op](*a), *arrays), np.float32)
        y = builder.constant("values", values)
        # A layer takes its bias as floats.
        if grid is not None and values.ndim > 1:
            step, low = (
                grid.along_axis(a, values.ndim) for a in (grid.level_scale, grid.level_offset)
            )
            codes = (np.rint((values - low) / step) - grid.qmin).astype(grid.code_type)
            y = builder.node("levels", "", [y])
            set_placeholder(y.producer(), WeightQuantizer(name, None, grid, codes, values))  # type: ignore[arg-type]
    elif grid is None or (grid.scale < 0).any():
        y = _levels(node, builder.op, *node.inputs)
    else:
        y = builder.node("levels", "", [x])
        set_placeholder(y.producer(), ActivationPlaceholder(name, grid))  # type: ignore[arg-type]
    replace(node.outputs[0], y)


def _refuse(node: ir.Node, reason: str) -> NoReturn:
    raise QonnxError(
        f"The QONNX node {node.name!r} is a {node.op_type}, and {reason}. Use the file as it was "
        "exported, before any tool transformed it."
    )


def _bits(node: ir.Node, place: int) -> int:
    if (bits := scalar(operand(node, place))) is None or bits % 1 or not 1 <= bits <= 64:
        _refuse(node, "its bit width is no constant from 1 to 64")
    return int(bits)


def _range(node: ir.Node) -> Range:
    """A Trunc is wide unless it says otherwise, and a Quant narrow."""
    flag = node.attributes.get_int
    is_narrow = bool(flag("narrow", int(node.op_type != "Trunc")))
    return Range(_bits(node, len(node.inputs) - 1), bool(flag("signed", 1)), is_narrow)


def _mode(node: ir.Node) -> str:
    default = "FLOOR" if node.op_type == "Trunc" else "ROUND"
    mode = node.attributes.get_string("rounding_mode", default).upper()
    if mode not in _DIRECT | _OF_MAGNITUDES:
        _refuse(node, f"its rounding mode {mode[:20]!r} is unknown")
    return mode


def _levels(node: ir.Node, op: Op, x: Any, scale: Any, zero: Any = None, *rest: Any) -> Any:
    """Step by step, as the dialect defines it."""

    def signs(x: Any) -> Any:
        return op("Where", op("GreaterOrEqual", x, _ZERO), _ONE, -_ONE)

    def rounded(x: Any) -> Any:
        if (mode := _mode(node)) in _DIRECT:
            return op(_DIRECT[mode], x)
        operator, half = _OF_MAGNITUDES[mode]
        return op("Mul", op("Sign", x), op(operator, op("Add", op("Abs", x), half)))

    if node.op_type == "BipolarQuant":
        return op("Mul", signs(x), scale)
    steps, codes = op("Add", op("Div", x, scale), zero), _range(node)
    if node.op_type == "Trunc" and len(rest) == 2:
        dropped = np.float32(2.0 ** (_bits(node, 3) - codes.bits))
        return op("Mul", op("Sub", rounded(op("Div", op("Round", steps), dropped)), zero), scale)
    if node.op_type == "Trunc":
        before, after = (constant(node.inputs[place]) for place in (1, 4))
        if before is None or after is None:
            _refuse(node, "its scales are computed")
        dropped, scale = np.exp2(np.rint(np.log2(after / before))), rest[1]
        steps, zero = op("Div", op("Round", steps), dropped), op("Div", zero, dropped)
    elif codes.bits == 1 and codes.is_signed:
        return op("Mul", op("Sub", signs(steps), zero), scale)
    clipped = op("Min", op("Max", steps, np.float32(codes.least)), np.float32(codes.most))
    return op("Mul", op("Sub", rounded(clipped), zero), scale)


def _grid(node: ir.Node) -> Grid | None:
    """If it has constants for at most one axis, and at most 16 bits."""
    is_bipolar, shape = node.op_type == "BipolarQuant", first_input(node).shape
    numbers = constant(node.inputs[1]), _ZERO if is_bipolar else constant(node.inputs[2])
    if node.op_type == "Trunc" or numbers[0] is None or numbers[1] is None:
        return None
    scale, zero = (a.astype(np.float32) for a in np.broadcast_arrays(numbers[0], numbers[1]))
    varying = [axis - scale.ndim for axis, size in enumerate(scale.shape) if size > 1]
    if len(varying) > 1 or (scale.ndim and (shape is None or scale.ndim > len(shape))):
        return None
    axis = varying[0] + len(shape or ()) if varying else None
    scale, zero = (a.reshape(() if axis is None else -1) for a in (scale, zero))
    if is_bipolar or ((codes := _range(node)).bits == 1 and codes.is_signed):
        if zero.any() or (scale < 0).any():
            return None
        return Grid(zero + 1, zero, Rounding.FLOOR, -1, 0, 2 * scale, scale, axis)
    rounding = MODES.get(_mode(node))
    if codes.bits > 16 or codes.least == codes.most or rounding is None:
        return None
    if rounding is Rounding.HALF_UP and codes.is_signed:
        return None
    return Grid(scale, -zero * scale, rounding, codes.least, codes.most, scale, -zero * scale, axis)


class _SameCodes(AnyCpu):
    """It rounds no bias, so that only float noise can move a code."""

    name = NAME

    def write_layer(self, layer: FoldedLayer, weight: IntegerWeight, store: WeightStore) -> bool:
        return write_integer_layer(layer, weight, store, rounds_bias=False)

    def write_quantizer(
        self,
        builder: Builder,
        x: ir.Value,
        placeholder: ActivationPlaceholder,
        entry: Grid,
        exit: Grid,
    ) -> WrittenQuantizer | None:
        """QuantizeLinear rounds to nearest, and adds its zero point afterwards."""
        if entry.rounding is Rounding.HALF_EVEN and not entry.offset.any():
            return None
        rank = len(x.shape or ())
        steps = builder.op("Div", x, entry.along_axis(entry.scale, rank))
        for shift in (-entry.offset / entry.scale, _HALF * (entry.rounding is Rounding.HALF_UP)):
            whole = np.where(np.abs(shift - np.rint(shift)) < 2.0**-14, np.rint(shift), shift)
            if whole.any():
                steps = builder.op("Add", steps, entry.along_axis(whole, rank).astype(np.float32))
        steps = builder.op("Round" if entry.rounding is Rounding.HALF_EVEN else "Floor", steps)
        bounds = np.array(placeholder.code_range or (0, entry.max_code), np.float32) + entry.qmin
        codes = builder.op(
            "QuantizeLinear", builder.op("Clip", steps, *bounds), _ONE, entry.code_type(-entry.qmin)
        )
        codes.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(entry.code_type)))
        zero = exit.zero_point if placeholder.has_zero_point else -exit.qmin
        zeros = np.full(exit.level_scale.shape, zero, exit.code_type)
        levels = builder.op("DequantizeLinear", codes, exit.level_scale, zeros, axis=exit.axis)
        if not placeholder.has_zero_point and exit.level_offset.any():
            levels = builder.op("Add", levels, exit.along_axis(exit.level_offset, rank))
        return WrittenQuantizer(codes, levels)
