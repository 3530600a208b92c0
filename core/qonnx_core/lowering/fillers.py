"""Put every operator of a QDQ graph between quantizers, for hardware that has no floats.

An operator keeps 8 bits if the model rounds all its tensors so. Any other gets 16, over ranges that
interval arithmetic proves. So a filler never clips, and costs little more than the float noise.
"""

import math

import numpy as np
import onnx_ir as ir

from qonnx_core.errors import QonnxError
from qonnx_core.graph.bounds import Bounds, Interval, weight_values
from qonnx_core.graph.edits import Builder, constant, first_input, is_op, operand, producer
from qonnx_core.graph.layers import FLOAT_LAYERS
from qonnx_core.graph.traits import Trait, has_trait
from qonnx_core.lowering.integer_weight import LARGEST_BIAS
from qonnx_core.lowering.layer_edits import add_after

# In the name of each filler's nodes and constants.
_MARK = ".filler"
# The places of float operands that are settings, and stay constants.
_SETTINGS = {"Clip": (1, 2), "Resize": (1, 2), "Pad": (2,), "Range": (0, 1, 2)}
_FLOAT = ir.DataType.FLOAT

# A scale, and a zero point of the codes' type.
Encoding = tuple[np.ndarray, np.ndarray]


def add_fillers(model: ir.Model) -> None:
    """It needs the type of each tensor, and fixed shapes."""
    graph = model.graph
    filler = _Filler(Bounds(graph, model.opset_imports[""]))
    for node in list(graph):
        if not is_op(node, "QuantizeLinear", "DequantizeLinear", "Constant", "Shape"):
            filler.surround(node)


def remove_fillers(graph: ir.Graph) -> None:
    for node in list(graph):
        is_filler = is_op(node, "DequantizeLinear") and _MARK in str(node.name)
        if is_filler and (quantize := producer(first_input(node), "QuantizeLinear")):
            y, x = node.outputs[0], first_input(quantize)
            if y.is_graph_output():
                x.name, y.name = y.name, f"{y.name}{_MARK}"
            y.replace_all_uses_with(x, replace_graph_outputs=True)
            graph.remove([node, quantize], safe=True)


class _Filler:
    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._widened: dict[ir.Value, ir.Value] = {}

    def surround(self, node: ir.Node) -> None:
        settings = _SETTINGS.get(node.op_type, ())
        places = [i for i, x in enumerate(node.inputs) if _is_float(x) and i not in settings]
        results = [y for y in node.outputs if _is_float(y) and (y.uses() or y.is_graph_output())]
        is_layer = is_op(node, *FLOAT_LAYERS) and weight_values(node.inputs[1]) is not None
        places = places[:1] if is_layer else places
        for place in (p for p in places if constant(node.inputs[p]) is None):
            if _encoding_before(x := node.inputs[place]) is None:  # type: ignore[arg-type]
                node.replace_input_with(place, self._wide(node, x))  # type: ignore[arg-type]
        own = _encoding_before(first_input(node)) if places[:1] == [0] else None
        if own and own[0].size == 1 and _only_moves(node):
            for y in results:
                if not _is_same(own, _encoding_after(y)):
                    _round_result(y, own)
            return
        given = [_encoding_before(x) for p in places if constant(x := node.inputs[p]) is None]  # type: ignore[arg-type]
        is_narrow = all(map(_is_narrow, [*given, *map(_encoding_after, results)]))
        is_narrow &= all(_has_one_value(constant(node.inputs[p])) for p in places)
        for place in places:
            x = node.inputs[place]
            assert x is not None
            if (array := constant(x)) is not None:
                encoding = _encoding(x, self._bounds.reached(x), is_narrow and array.size > 0)
                node.replace_input_with(place, _rounded(node, x, encoding))
            # A product's second operand can keep 8 bits, as a weight does.
            elif is_op(node, "MatMul") and place == 1:
                continue
            elif not is_narrow and _is_narrow(_encoding_before(x)):
                node.replace_input_with(place, self._wide(node, x))
        for y in () if is_narrow else results:
            if (after := _encoding_after(y)) is None or _is_narrow(after):
                _round_result(y, _encoding(y, self._bounds.needed(y)))
        if is_layer:
            self._round_bias(node)

    def _round_bias(self, layer: ir.Node) -> None:
        """To int32, at the scale of the layer's sums. One that does not fit is added afterwards."""
        x, weight = (_encoding_before(value) for value in layer.inputs[:2] if value is not None)
        if x is None or weight is None or (bias := constant(operand(layer, 2))) is None:
            return
        builder, scale = Builder(layer, f"{layer.name}.bias"), x[0] * weight[0]
        codes = np.rint(bias.ravel() / scale.astype(np.float64))
        if np.abs(codes).max() <= 1.5 * LARGEST_BIAS:
            operands = codes.astype(np.int32), scale, np.zeros(scale.shape, np.int32)
            layer.replace_input_with(2, builder.op("DequantizeLinear", *operands, axis=0))
            return
        y = layer.outputs[0]
        (low, high), span = self._bounds.needed(y), (float(bias.min()), float(bias.max()))
        apart = builder.constant("apart", bias.reshape(-1, *[1] * (len(y.shape or ()) - 2)))
        layer.resize_inputs(2)
        add_after(layer, _rounded(layer, apart, _encoding(apart, span)))
        _round_result(y, _encoding(y, (low - span[1], high - span[0])))

    def _wide(self, reader: ir.Node, x: ir.Value) -> ir.Value:
        """`x` in 16 bits. From 8 bits, that loses nothing."""
        if x not in self._widened:
            if (own := _encoding_before(x)) is not None and own[0].size == 1:
                zero = int(own[1]) - int(np.iinfo(own[1].dtype).min)
                encoding = own[0] / np.float32(256), np.array(256 * zero, np.uint16)
            else:
                encoding = _encoding(x, self._bounds.needed(x))
            self._widened[x] = _rounded(reader, x, encoding)
        return self._widened[x]


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == _FLOAT


def _only_moves(node: ir.Node) -> bool:
    return has_trait(node, Trait.SELECTS) or (
        is_op(node, "Pad") and not np.any(constant(operand(node, 2)))
    )


def _has_one_value(array: np.ndarray | None) -> bool:
    """Then 8 bits hold it exactly. None stands for a tensor that is no constant."""
    return array is None or bool((array == array.flat[0]).all())


def _parameters(node: ir.Node | None) -> Encoding | None:
    scale, zero = (node and constant(operand(node, place)) for place in (1, 2))
    return (scale, zero) if isinstance(scale, np.ndarray) and isinstance(zero, np.ndarray) else None


def _encoding_before(x: ir.Value) -> Encoding | None:
    return _parameters(producer(x, "DequantizeLinear"))


def _encoding_after(y: ir.Value) -> Encoding | None:
    readers = y.consumers()
    is_alone = len(readers) == 1 and not y.is_graph_output()
    return _parameters(readers[0]) if is_alone and is_op(readers[0], "QuantizeLinear") else None


def _is_narrow(encoding: Encoding | None) -> bool:
    return encoding is not None and encoding[1].itemsize == 1


def _is_same(a: Encoding, b: Encoding | None) -> bool:
    return b is not None and a[1].dtype == b[1].dtype and all(map(np.array_equal, a, b))


def _encoding(value: ir.Value, span: Interval, is_narrow: bool = False) -> Encoding:
    low, high = min(span[0], 0), max(span[1], 0)
    if not high - low < np.finfo(np.float32).max:
        maker = value.producer()
        what = (
            f"the result of the {maker.op_type} {maker.name}"
            if maker
            else f"the input {value.name}"
        )
        raise QonnxError(
            f"The target has no floats, and nothing bounds {what}. Put a quantizer right after it, "
            "or leave that step out of the model. `quantize` with data rounds each layer's input."
        )
    dtype = np.uint8 if is_narrow else np.uint16
    most = int(np.iinfo(dtype).max)
    # A whole zero point moves the range by up to a step.
    scale = (high - low) / (most - (low < 0 < high)) or 1.0
    return np.array(scale, np.float32), np.array(min(math.ceil(-low / scale - 1e-3), most), dtype)


def _rounded(reader: ir.Node, x: ir.Value, encoding: Encoding) -> ir.Value:
    builder = Builder(reader, f"{x.name}{_MARK}")
    parameters = [
        builder.constant(*each) for each in zip(("scale", "zero_point"), encoding, strict=True)
    ]
    y = builder.op("DequantizeLinear", builder.op("QuantizeLinear", x, *parameters), *parameters)
    y.type, y.shape = x.type, x.shape
    return y


def _round_result(y: ir.Value, encoding: Encoding) -> None:
    maker, readers = y.producer(), list(y.uses())
    assert maker is not None
    assert maker.graph is not None
    maker.append(end := ir.node("Identity", [None]))
    rounded = _rounded(end, y, encoding)
    maker.graph.remove(end)
    for reader, place in readers:
        reader.replace_input_with(place, rounded)
    outputs = maker.graph.outputs
    outputs[:] = [rounded if value is y else value for value in outputs]
