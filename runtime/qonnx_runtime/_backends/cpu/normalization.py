"""Give LayerNorm and RMSNorm, with a quantizer after them, to the `Normalize` kernels."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import (
    Builder,
    constant,
    first_input,
    operand,
    replace,
)
from qonnx_core.graph.traits import MICROSOFT
from qonnx_runtime._backends.cpu.float_order import keeps_bits
from qonnx_runtime._backends.cpu.row_quantizer import no_quantizer, read_quantizer, step_on_rows
from qonnx_runtime._backends.inference.contents import numbers_in
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.matching import made_by, matches, next_step
from qonnx_runtime._backends.rewrites.substitute import undo

# onnxruntime's fused forms, each with its plain one and the place of the bias of its first input.
_WITH_SKIP = {
    "SkipLayerNormalization": ("LayerNormalization", 4),
    "SkipSimplifiedLayerNormalization": ("SimplifiedLayerNormalization", 3),
}
_PLAIN = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")
_PROBE = f"""probe (float[1, n, 389] x, float[389] gain, float[389] bias) => (float[1, n, 389] y) {{
    skip = Sin (x)
    y = {MICROSOFT}.SkipLayerNormalization <epsilon = 0.01> (x, skip, gain, bias, gain)
}}"""


class _Norm(NamedTuple):
    x: ir.Value
    y: ir.Value
    gain: np.ndarray
    bias: np.ndarray | None
    epsilon: float
    is_centred: bool


def split_skips(graph: ir.Graph, same_bits: bool) -> list[ir.Node]:
    """Return the plain norms that are left. The sums can then go into the product before them."""
    skips = [node for node in graph if matches(node, *_WITH_SKIP)]
    if same_bits:
        skips = [n for n in skips if n.op_type == "SkipLayerNormalization" and _sums_as_we_do()]
    return [norm for node in skips if (norm := _split(node, same_bits)) is not None]


def substitute_normalizations(nodes: Iterable[ir.Node], in_order: bool) -> None:
    """`in_order` gives the bits of the SkipLayerNormalization that each node was a part of."""
    for node in nodes:
        norm = _read_operator(node) if matches(node, *_PLAIN) else _read_spelled_out(node)
        assert norm is not None or not in_order
        if norm is not None:
            _write(node, norm, in_order)


def _split(node: ir.Node, in_order: bool) -> ir.Node | None:
    op_type, place = _WITH_SKIP[node.op_type]
    x, given = first_input(node), [value for value in node.inputs[2:] if value is not None]
    arrays = [array for array in map(constant, given) if array is not None]
    if len(arrays) < len(given) or any(map(_is_used, node.outputs[1:3])):
        return None
    if any(not _spans_a_row(x, array, -1) for array in arrays):
        return None
    builder, shape = Builder(node, str(node.name or node.outputs[0].name)), x.shape
    terms = [("skip", node.inputs[1]), ("bias", operand(node, place))]
    # A product's kernel adds its bias first.
    for role, term in terms if in_order else reversed(terms):
        if term is not None:
            x = builder.node(role, "Add", [x, term])
            x.type, x.shape = ir.TensorType(ir.DataType.FLOAT), shape
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    y = builder.node("norm", op_type, [x, *node.inputs[2:place]], epsilon=epsilon)
    for total in filter(_is_used, node.outputs[3:]):
        replace(total, x)
    replace(node.outputs[0], y)
    return y.producer()


@functools.cache
def _sums_as_we_do() -> bool:
    def rewrite(graph: ir.Graph) -> None:
        substitute_normalizations(filter(None, [_split(graph[-1], in_order=True)]), in_order=True)

    x = np.random.default_rng(0).standard_normal((1, 21, 389), np.float32)
    return keeps_bits(rewrite, _PROBE, {"gain": x[0, 0], "bias": x[0, 1]}, [x, x[:, :1]])


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _read_operator(node: ir.Node) -> _Norm | None:
    x, gain, bias = first_input(node), constant(node.inputs[1]), constant(operand(node, 2))
    if gain is None:
        return None
    if operand(node, 2) is not None and (bias is None or bias.shape != gain.shape):
        return None
    if not _spans_a_row(x, gain, node.attributes.get_int("axis", -1)):
        return None
    if any(map(_is_used, node.outputs[1:])):
        return None
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    return _Norm(x, node.outputs[0], gain, bias, epsilon, node.op_type == "LayerNormalization")


def _read_spelled_out(node: ir.Node) -> _Norm | None:
    """x / sqrt(mean(x ** 2) + epsilon), or the same with a reciprocal, and any gain after it."""
    if not matches(node, "Mul", "Div"):
        return None
    x, root, y = first_input(node), node.inputs[1], node.outputs[0]
    if node.op_type == "Mul":
        inverse = made_by(root, "Reciprocal")
        root = None if inverse is None else inverse.inputs[0]
    sqrt = made_by(root, "Sqrt")
    if sqrt is None or (total := undo(first_input(sqrt), "Add")) is None or total[1].size != 1:
        return None
    mean, sizes = made_by(total[0], "ReduceMean", "GlobalAveragePool"), sizes_of(x)
    if mean is None or not sizes or not _is_over_rows(mean, len(sizes)):
        return None
    square, width = made_by(mean.inputs[0], "Pow", "Mul"), sizes[-1]
    if square is None or square.inputs[0] is not x or not isinstance(width, int) or not width:
        return None
    is_two = (power := constant(square.inputs[1])) is not None and power.tolist() in (2, [2])
    if not (is_two if square.op_type == "Pow" else square.inputs[1] is x):
        return None
    gain, after = np.ones(width, np.float32), next_step(y)
    if after is not None and (found := step_on_rows(y, after, "Mul", width)) is not None:
        gain, y = found, after.outputs[0]
    return _Norm(x, y, gain, None, total[1].item(), False)


def _is_over_rows(mean: ir.Node, rank: int) -> bool:
    if mean.op_type == "GlobalAveragePool":
        return rank == 3
    axes = mean.attributes.get_ints("axes") or numbers_in(operand(mean, 1)) or ()
    return list(axes) in ([-1], [rank - 1])


def _spans_a_row(x: ir.Value, gain: np.ndarray, axis: int) -> bool:
    sizes = sizes_of(x)
    is_last = sizes is not None and axis in (-1, len(sizes) - 1)
    return sizes is not None and is_last and gain.size > 0 and gain.shape == sizes[-1:]


def _write(last: ir.Node, norm: _Norm, in_order: bool) -> None:
    assert last.graph is not None
    y, width = norm.y, norm.gain.size
    # Of several quantizers, as before the projections of attention, the kernel takes one.
    readers = (node for node in y.consumers() if node.graph is last.graph)
    found = next(filter(None, (read_quantizer(y, node, width) for node in readers)), None)
    quantizer, results = no_quantizer(width), [y]
    if found is not None:
        quantizer, results = found[0], [found[1]] if next_step(y) else [y, found[1]]
    kernel = "Normalize" if results[0] is y else "NormalizeToCodes"
    name = str(last.name or y.name)
    builder, bias = (
        Builder(last, name),
        np.full_like(norm.gain, -0.0) if norm.bias is None else norm.bias,
    )
    constants = {"gain": norm.gain, "bias": bias, "factors": quantizer.factors}
    attributes = {
        "epsilon": norm.epsilon,
        "centred": int(norm.is_centred),
        "in_order": int(in_order),
    }
    node = ir.node(
        kernel,
        [norm.x, *(builder.constant(role, array) for role, array in constants.items())],
        attributes | quantizer.attributes,
        domain=KERNEL_DOMAIN,
        num_outputs=len(results),
        name=name,
    )
    last.graph.insert_before(last, node)
    for index in reversed(range(len(results))):
        node.outputs[index].name = f"{name}.{kernel}_{index}"
        replace(results[index], node.outputs[index])
