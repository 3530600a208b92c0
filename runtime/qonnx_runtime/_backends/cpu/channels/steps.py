"""What each operator makes of a view of channels, with onnxruntime's arithmetic."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, operand
from qonnx_runtime._backends.cpu.channels.views import View, joined
from qonnx_runtime._backends.layers.codes import INT8, UINT8, Codes, grid_of
from qonnx_runtime._backends.layers.windows import to_first, to_last
from qonnx_runtime._backends.matching.forms import made_by, matches
from qonnx_runtime._backends.matching.probe import Probe
from qonnx_runtime._backends.matching.reasons import Declined

ViewOf = Callable[[ir.Value | None], View | None]
# IEEE 754 leaves these no choice.
_EXACT = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


def views_after(node: ir.Node, view_of: ViewOf) -> Sequence[View] | None:
    """One for each output, if the node only moves channels or maps their values."""
    if not matches(node, node.op_type):
        return None
    if node.op_type == "Split":
        view = view_of(node.inputs[0])
        return _split(node, view) if view else None
    if node.op_type in ("Concat", "QLinearConcat"):
        result = _concat(node, view_of)
    elif node.op_type in _EXACT:
        result = _arithmetic(node, view_of)
    elif not node.inputs or (view := view_of(node.inputs[0])) is None or len(node.outputs) > 1:
        return None
    else:
        result = _STEPS[node.op_type](node, view) if node.op_type in _STEPS else None
    return [result] if result else None


def _dequantize(node: ir.Node, view: View) -> View | None:
    return view.mapped(grid.levels) if (grid := grid_of(node, UINT8, INT8)) else None


def _quantize(node: ir.Node, view: View) -> View | None:
    grid = grid_of(node, UINT8, INT8)
    return view.mapped(grid.codes) if grid and not np.isnan(view.levels).any() else None


def _look_up(node: ir.Node, view: View) -> View | None:
    table = constant(node.inputs[1])
    return None if table is None else view.mapped(lambda codes: table[codes.view(np.uint8)])


def _clip(node: ir.Node, view: View) -> View | None:
    if node.op_type == "Relu":
        return view.mapped(lambda levels: np.maximum(levels, levels.dtype.type(0)))
    low, high = constant(operand(node, 1)), constant(operand(node, 2))
    if low is None or high is None:
        return None
    return view.mapped(lambda levels: np.minimum(np.maximum(levels, low), high))


def _transpose(node: ir.Node, view: View) -> View | None:
    order = (to_first if view.is_last else to_last)(view.rank)
    is_ours = list(node.attributes.get_ints("perm", ())) == order
    return replace(view, is_last=not view.is_last) if is_ours else None


def _concat(node: ir.Node, view_of: ViewOf) -> View | None:
    requantizes = node.op_type == "QLinearConcat"
    views = []
    for place in range(2, len(node.inputs), 3) if requantizes else range(len(node.inputs)):
        view = view_of(node.inputs[place])
        if view and requantizes:
            view = _requantized(view, node, place)
        if view is None or node.attributes["axis"].as_int() % view.rank != view.axis:
            return None
        views.append(view)
    return joined(views) if len({(view.rank, view.is_last) for view in views}) == 1 else None


def _requantized(view: View, concat: ir.Node, place: int) -> View | None:
    with suppress(Declined):
        source = Codes(*concat.inputs[place : place + 3]).grid(UINT8, INT8)  # type: ignore[arg-type]
        target = Codes(concat.outputs[0], *concat.inputs[:2]).grid(UINT8, INT8)  # type: ignore[arg-type]
        return view.mapped(lambda codes: target.codes(source.levels(codes)))
    return None


def _split(node: ir.Node, view: View) -> Sequence[View] | None:
    channels, count = len(view.sources), len(node.outputs)
    sizes = node.attributes.get_ints("split") or constant(operand(node, 1))
    if sizes is None and operand(node, 1) is None:
        sizes = np.diff(np.minimum(np.arange(count + 1) * -(-channels // count), channels))
    if sizes is None or node.attributes.get_int("axis", 0) % view.rank != view.axis:
        return None
    if min(sizes) < 1 or sum(sizes) != channels:
        return None
    return [view.taken(part) for part in np.split(np.arange(channels), np.cumsum(sizes)[:-1])]


def _slice(node: ir.Node, view: View) -> View | None:
    start, end, axis, step = (constant(operand(node, place)) for place in range(1, 5))
    step = np.ones(1, np.int64) if operand(node, 4) is None else step
    if start is None or end is None or axis is None or step is None or axis.size != 1:
        return None
    channels = np.arange(len(view.sources))[start.item() : end.item() : step.item()]
    is_ours = axis.item() % view.rank == view.axis and step.item() > 0 and channels.size
    return view.taken(channels) if is_ours else None


def _pad(node: ir.Node, view: View) -> View | None:
    pads = constant(operand(node, 1))
    value = np.zeros(()) if operand(node, 2) is None else constant(operand(node, 2))
    if pads is None or value is None or operand(node, 3) is not None or pads.min() < 0:
        return None
    before, after = pads[view.axis :: view.rank]
    if before + after != pads.sum():
        return None
    return joined([view.filled(before, value), view, view.filled(after, value)])


def _arithmetic(node: ir.Node, view_of: ViewOf) -> View | None:
    for place in (0, 1):
        view, array = view_of(node.inputs[place]), _parameter(node.inputs[1 - place])
        if view is None or array is None or array.dtype != np.float32 or array.ndim > view.rank:
            continue
        if ((1,) * (view.rank - array.ndim) + array.shape)[view.axis] != array.size:
            continue
        if array.size in (1, len(view.sources)):
            operands = [view.levels, array.reshape(-1, 1)][:: -1 if place else 1]
            with np.errstate(all="ignore"):
                return replace(view, levels=_EXACT[node.op_type](*operands))
    return None


def _parameter(value: ir.Value | None) -> np.ndarray | None:
    """A constant, which may be stored as codes."""
    if (node := made_by(value, "DequantizeLinear")) is None:
        return constant(value)
    stored = Codes.of(node)
    with suppress(Declined):
        if (codes := constant(stored.value)) is not None:
            count = len(codes) if codes.ndim == 1 else 1
            centred = codes.astype(np.int64) - stored.zeros(count)
            return (centred.astype(np.float32) * stored.scales(count)).reshape(codes.shape)
    return None


def _normalize(node: ir.Node, view: View) -> View | None:
    """onnxruntime is asked, since its square root and its rounding depend on the build."""
    arrays = [array for value in node.inputs[1:] if (array := _parameter(value)) is not None]
    if view.is_last or len(arrays) != 4 or node.graph is None:
        return None
    probe = Probe(node.graph.opset_imports)
    result = probe.copy(node, [probe.input("x", ir.DataType.FLOAT), *map(probe.constant, arrays)])
    session, levels = probe.open([(result, ir.DataType.FLOAT)]), view.each_level()
    whole, few = (
        session.run(None, {"x": np.ascontiguousarray(part[None])})[0][0]
        for part in (levels, levels[:, 100:103])
    )
    # A scalar tail could round otherwise than the vectors.
    return replace(view, levels=whole) if np.array_equal(whole[:, 100:103], few) else None


_STEPS: dict[str, Callable[[ir.Node, View], View | None]] = {
    "BatchNormalization": _normalize,
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "Pad": _pad,
    "QuantizeLinear": _quantize,
    "Relu": _clip,
    "Slice": _slice,
    "Table": _look_up,
    "Transpose": _transpose,
}
