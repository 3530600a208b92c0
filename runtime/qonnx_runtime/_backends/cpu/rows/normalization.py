"""Give LayerNorm and RMSNorm, with a quantizer after them, to the `Normalize` kernels."""

import functools

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, first_input, operand, replace
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.rows.row_quantizer import no_quantizer, read_quantizer
from qonnx_runtime._backends.inference.contents import numbers_in
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.forms import is_used, maker, next_step
from qonnx_runtime._backends.matching.patterns import Const, Match, Op, fusion, in_order
from qonnx_runtime._backends.matching.probe import keeps_bits
from qonnx_runtime._backends.matching.reasons import fixed, require
from qonnx_runtime._backends.matching.substitute import substitute

# onnxruntime's fused forms, each with its plain one and the place of the bias of its first input.
_WITH_SKIP = {
    "SkipLayerNormalization": ("LayerNormalization", 4),
    "SkipSimplifiedLayerNormalization": ("SimplifiedLayerNormalization", 3),
}
# Marks a norm that has to give the bits of the SkipLayerNormalization that it was a part of.
_IN_ORDER = "qonnx_in_order"
_PROBE = """probe (float[1, n, 389] x, float[389] gain, float[389] bias) => (float[1, n, 389] y) {
    skip = Sin (x)
    y = com.microsoft.SkipLayerNormalization <epsilon = 0.01> (x, skip, gain, bias, gain)
}"""


@fusion(Op(" ".join(_WITH_SKIP)), "Normalize")
def split_skips(found: Match, backend: Backend) -> None:
    """The sums can then go into the product before them."""
    if backend.same_bits:
        is_known = found.node.op_type == "SkipLayerNormalization" and _sums_as_we_do()
        require(is_known, "onnxruntime sums it in another order")
    _split(found.node, backend.same_bits)


def _split(node: ir.Node, in_order: bool) -> None:
    (op_type, place), x = _WITH_SKIP[node.op_type], first_input(node)
    require(not any(map(is_used, node.outputs[1:3])), "its statistics are read")
    for value in filter(None, node.inputs[2:]):
        _row(value, x)
    builder, shape = Builder(node, str(node.name or node.outputs[0].name)), x.shape
    terms = [("skip", node.inputs[1]), ("bias", operand(node, place))]
    # A product's kernel adds its bias first.
    for role, term in terms if in_order else reversed(terms):
        if term is not None:
            x = builder.node(role, "Add", [x, term])
            x.type, x.shape = ir.TensorType(ir.DataType.FLOAT), shape
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    y = builder.node("norm", op_type, [x, *node.inputs[2:place]], epsilon=epsilon)
    maker(y).meta[_IN_ORDER] = in_order
    for total in filter(is_used, node.outputs[3:]):
        replace(total, x)
    replace(node.outputs[0], y)


@functools.cache
def _sums_as_we_do() -> bool:
    step = in_order(lambda graph, _: _split(graph[-1], in_order=True), _operators)
    x = np.random.default_rng(0).standard_normal((1, 21, 389), np.float32)
    return keeps_bits(step, _PROBE, [{"x": x}, {"x": x[:, :1]}], {"gain": x[0, 0], "bias": x[0, 1]})


def _row(value: ir.Value | None, x: ir.Value) -> np.ndarray:
    row = fixed(value, "gain or bias")
    require(row.size and row.shape == (sizes_of(x) or (None,))[-1:], "its gain or bias is no row")
    return row


@fusion(Op("LayerNormalization SimplifiedLayerNormalization RMSNormalization", "x"), "Normalize")
def _operators(found: Match, backend: Backend) -> None:
    node, x = found.node, found["x"]
    in_order = node.meta.get(_IN_ORDER, False)
    require(in_order or not backend.same_bits, "onnxruntime sums it in another order")
    require(not any(map(is_used, node.outputs[1:])), "its statistics are read")
    gain, bias = _row(node.inputs[1], x), _row(node.inputs[2], x) if operand(node, 2) else None
    require(node.attributes.get_int("axis", -1) in (-1, len(x.shape or ()) - 1), "it spans rows")
    attributes = {
        "epsilon": node.attributes.get_float("epsilon", 1e-5),
        "centred": int(node.op_type == "LayerNormalization"),
        "in_order": int(in_order),
    }
    _write(found, found.result, gain, bias, attributes, backend)


def _spelled_out(found: Match, backend: Backend) -> None:
    require(not backend.same_bits, "onnxruntime sums it in another order")
    sizes, mean, epsilon = (
        sizes_of(found["x"]) or (0,),
        maker(found["mean"]),
        found.array("epsilon"),
    )
    axes = list(mean.attributes.get_ints("axes") or numbers_in(operand(mean, 1)) or ())
    is_pool = mean.op_type == "GlobalAveragePool"
    require(len(sizes) == 3 if is_pool else axes in ([-1], [len(sizes) - 1]), "it spans rows")
    require(isinstance(sizes[-1], int) and sizes[-1] and epsilon.size == 1, "its width varies")
    chain = Chain(found.result, int(sizes[-1]))
    if (gain := chain.take_numbers("Mul")) is None:
        gain = np.ones(chain.channels, np.float32)
    attributes = {"epsilon": epsilon.item(), "centred": 0, "in_order": 0}
    _write(found, chain.value, gain, None, attributes, backend)


def _write(
    found: Match,
    y: ir.Value,
    gain: np.ndarray,
    bias: np.ndarray | None,
    attributes: dict[str, float],
    backend: Backend,
) -> None:
    # Of several quantizers, as before the projections of attention, the kernel takes one.
    chains = (Chain(y, gain.size, next=node) for node in y.consumers() if node.graph is y.graph)
    quantizer, results = no_quantizer(gain.size), [y]
    if taken := next(filter(None, (read_quantizer(chain, backend) for chain in chains)), None):
        quantizer, results = taken[0], [taken[1]] if next_step(y) else [y, taken[1]]
    kernel = "Normalize" if results[0] is y else "NormalizeToCodes"
    bias = np.full_like(gain, -0.0) if bias is None else bias
    inputs = found["x"], gain, bias, quantizer.factors
    substitute(results, kernel, inputs, attributes | quantizer.attributes, anchor=found.node)


_ROOTS = [
    Op("Sqrt", Op("Add", Op("ReduceMean GlobalAveragePool", square, name="mean"), Const("epsilon")))
    for square in (Op("Pow", "x", 2), Op("Mul", "x", "x"))
]
_FORMS = [
    form
    for root in _ROOTS
    for form in (Op("Div", "x", root), Op("Mul", "x", Op("Reciprocal", root)))
]
normalizations = in_order(_operators, *(fusion(form, "Normalize")(_spelled_out) for form in _FORMS))
