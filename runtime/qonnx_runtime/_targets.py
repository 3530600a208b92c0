"""What each runtime accepts. `quantize` and export follow this, and `violations` checks it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from qonnx_runtime._errors import QonnxError
from qonnx_runtime._graph import constant, first_input, is_op, operand, producer

_T = ir.DataType
_BYTES = frozenset({_T.UINT8, _T.INT8})
_NIBBLES = frozenset({_T.UINT4, _T.INT4})
_INTEGER_LAYERS = frozenset({"ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"})


@dataclass(frozen=True)
class Target:
    name: str
    # Its kernels may add two products in 16 bits, so a layer that could overflow needs care.
    saturates: bool = False
    # It has onnxruntime's CPU kernels, with an int32 bias. Otherwise a bias stays float.
    fuses_layers: bool = True
    # It sees a quantizer only in a Q and a DQ with the same parameters and nothing between them.
    plain_pairs: bool = False
    # Codes are int8 around 0, with constant positive scales, and only Q and DQ touch them.
    symmetric: bool = False
    # It moves levels that miss zero by a fraction of a step, without a word.
    rounds_offsets: bool = False
    # None if it takes all.
    code_types: frozenset[ir.DataType] | None = None
    missing_operators: frozenset[str] = frozenset()
    opset: int = 21


DEFAULT = Target("onnxruntime", saturates=True)
_OPENVINO = Target(
    "openvino", saturates=True, fuses_layers=False, plain_pairs=True, rounds_offsets=True
)
TARGETS = {
    target.name: target
    for target in (
        DEFAULT,
        Target("vnni"),
        Target("arm"),
        Target(
            "cuda",
            fuses_layers=False,
            code_types=_BYTES | _NIBBLES,
            missing_operators=_INTEGER_LAYERS,
        ),
        _OPENVINO,
        replace(_OPENVINO, name="openvino-vnni", saturates=False),
        Target(
            "tensorrt",
            fuses_layers=False,
            plain_pairs=True,
            symmetric=True,
            code_types=frozenset({_T.INT8, _T.INT4}),
            missing_operators=_INTEGER_LAYERS | {"DynamicQuantizeLinear"},
            opset=20,
        ),
    )
}


def target_named(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise QonnxError(f"Expected target to be one of {', '.join(TARGETS)}, not {name!r}.")
    return TARGETS[name]


def strictest(names: str | Sequence[str]) -> Target:
    """What one quantized model must keep to, to serve them all."""
    targets = [
        target_named(name)
        for name in (names if isinstance(names, list | tuple) and names else [names])
    ]
    types = [target.code_types for target in targets if target.code_types is not None]
    return replace(
        targets[0],
        name=" and ".join(target.name for target in targets),
        saturates=any(target.saturates for target in targets),
        plain_pairs=any(target.plain_pairs and target.saturates for target in targets),
        symmetric=any(target.symmetric for target in targets),
        code_types=frozenset.intersection(*types) if types else None,
    )


def violations(model: ir.Model, target: Target) -> list[tuple[str, str]]:
    """Each node that `target` cannot run as it stands, and why. Functions must be inlined."""
    return [
        (node.name or str(node.outputs[0].name), reason)
        for node in model.graph.all_nodes()
        if (reason := next(_reasons(node, target), None))
    ]


def _reasons(node: ir.Node, target: Target) -> Iterator[str]:
    if node.op_type in target.missing_operators or (target.symmetric and node.domain):
        yield f"there is no {node.op_type} for it"
    if is_op(node, "QuantizeLinear", "DequantizeLinear"):
        codes = node.outputs[0] if node.op_type == "QuantizeLinear" else first_input(node)
        dtype = (operand(node, 2) or codes).dtype or _T.UINT8
        if target.code_types is not None and dtype not in target.code_types:
            yield f"its codes are {dtype.name.lower()}"
        if target.symmetric:
            yield from _asymmetries(node, dtype)
    elif target.symmetric and any(
        value is not None and value.dtype in _BYTES | _NIBBLES and not value.is_graph_input()
        for value in node.inputs
    ):
        yield f"it is a {node.op_type} on codes, which only a DQ may read"


def _asymmetries(node: ir.Node, dtype: ir.DataType) -> Iterator[str]:
    scale, zero, x = constant(node.inputs[1]), operand(node, 2), first_input(node)
    if scale is None:
        yield "its scale is computed"
        return
    if not (scale > 0).all():
        yield "its scale is not positive"
    if zero is not None and ((zeros := constant(zero)) is None or zeros.astype(int).any()):
        yield "its zero point is not 0"
    quantize = producer(x, "QuantizeLinear")
    is_weight = constant(x if quantize is None else first_input(quantize)) is not None
    if not is_weight and (scale.size > 1 or dtype in _NIBBLES):
        yield "only weights may have 4 bits, or more than one scale"
    if dtype == _T.INT8 and node.attributes.get_int("block_size"):
        yield "its 8-bit codes are in blocks"
