"""A product with a constant matrix, the steps after it that its kernel takes over, and its node."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, operand, replace
from qonnx_runtime._backends.cpu.row_quantizer import (
    RowQuantizer,
    no_quantizer,
    read_quantizer,
    step_on_rows,
)
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.library import KERNEL_DOMAIN
from qonnx_runtime._backends.rewrites.matching import matches, next_step

_MOST_RESULTS = 8


class Activation(enum.IntEnum):
    """As in custom_ops/cpu/linear/config.h."""

    NONE = 0
    RELU = 1
    GELU = 2
    TANH_GELU = 3


@dataclass
class Product:
    """quantizer(activation(x @ weights + bias) + residual)"""

    node: ir.Node
    kernel: str
    x: ir.Value
    # These have the channels last.
    weights: np.ndarray
    parameters: dict[str, np.ndarray]
    # What the kernel takes after those, and its own attributes.
    operands: tuple[ir.Value, ...]
    attributes: dict[str, int]
    result: ir.Value
    bias: np.ndarray | None = None
    activation: Activation = Activation.NONE
    residual: ir.Value | None = None
    quantizer: RowQuantizer | None = None

    @property
    def width(self) -> int:
        return int(self.weights.shape[1])

    @property
    def gives_floats(self) -> bool:
        return self.kernel in ("Linear", "GroupedLinear")

    def can_share_a_node(self, other: "Product") -> bool:
        kinds = [(p.kernel, p.x, p.operands, p.attributes, p.activation) for p in (self, other)]
        is_plain = self.gives_floats and self.residual is None and other.residual is None
        return is_plain and kinds[0] == kinds[1] and len(self.weights) == len(other.weights)


Reader = Callable[[ir.Node], Product | None]


def substitute_products(graph: ir.Graph, read: Reader, same_bits: bool) -> None:
    def extended(node: ir.Node) -> Product | None:
        if (product := read(node)) is not None and product.gives_floats:
            _extend(product, same_bits)
        return product

    for node in graph:
        if (first := extended(node)) is None:
            continue
        # Those on one input, as the projections of attention, prepare it once.
        others = (extended(n) for n in first.x.consumers() if n is not node and n.graph is graph)
        siblings = [other for other in others if other and first.can_share_a_node(other)]
        _write([first, *siblings][:_MOST_RESULTS])


def _extend(product: Product, same_bits: bool) -> None:
    """Each step rounds as its own node would. Only GELU has other bits."""
    node, width = next_step(product.result), product.width

    def take() -> ir.Node | None:
        assert node is not None
        product.result = node.outputs[0]
        return next_step(product.result)

    bias = step_on_rows(product.result, node, "Add", width)
    if product.bias is None and bias is not None:
        product.bias, node = bias, take()
    if node is not None and _take_activation(product, node, same_bits):
        node = take()
    if matches(node, "Add") and len(product.result.uses()) == 1:
        (other,) = (value for value in node.inputs if value is not product.result)
        if other is not None and _is_residual(other, product.result):
            product.residual, node = other, take()
    if product.kernel == "Linear" and (found := read_quantizer(product.result, node, width)):
        product.kernel, (product.quantizer, product.result) = "LinearToCodes", found


def _is_residual(other: ir.Value, result: ir.Value) -> bool:
    """The kernel broadcasts all axes but the last. That is slow, so it must not be expected."""
    a, b = sizes_of(other), sizes_of(result)
    if not a or not b or len(a) != len(b) or a[-1] != b[-1]:
        return False
    return all((one == 1) == (two == 1) for one, two in zip(a, b, strict=True))


def _take_activation(product: Product, node: ir.Node, same_bits: bool) -> bool:
    if matches(node, "Relu"):
        product.activation = Activation.RELU
        return True
    if same_bits or not matches(node, "Gelu", "BiasGelu", "FastGelu"):
        return False
    if (own := operand(node, 1)) is not None:
        bias = constant(own)
        if product.bias is not None or bias is None or bias.shape != (product.width,):
            return False
        product.bias = bias
    by_tanh = node.op_type == "FastGelu" or node.attributes.get_string("approximate") == "tanh"
    product.activation = Activation.TANH_GELU if by_tanh else Activation.GELU
    return True


def _write(products: Sequence[Product]) -> None:
    first = products[0]
    # A residual may be computed after the product's own node.
    anchor = first.node if first.residual is None else first.result.producer()
    assert anchor is not None
    assert anchor.graph is not None
    name = str(first.node.name or first.result.name)
    builder, widths = Builder(anchor, name), [product.width for product in products]

    def joined(role: str, arrays: list[np.ndarray]) -> ir.Value:
        return builder.constant(role, np.concatenate(arrays, -1) if arrays[1:] else arrays[0])

    quantizer = first.quantizer or no_quantizer(sum(widths))
    # Adding -0 changes no bit, not even that of a zero's sign.
    biases = [np.full(p.width, -0.0, np.float32) if p.bias is None else p.bias for p in products]
    inputs = [
        first.x,
        joined("weights", [product.weights for product in products]),
        joined("bias", biases),
        builder.constant("factors", quantizer.factors),
        *(joined(role, [p.parameters[role] for p in products]) for role in first.parameters),
        *first.operands,
        *([] if first.residual is None else [first.residual]),
    ]
    attributes: dict[str, Any] = {"results": len(widths), "widths": widths}
    attributes["activation"] = int(first.activation)
    attributes |= first.attributes | (quantizer.attributes if first.quantizer else {})
    node = ir.node(
        first.kernel, inputs, attributes, domain=KERNEL_DOMAIN, num_outputs=len(widths), name=name
    )
    anchor.graph.insert_before(anchor, node)
    for index, (product, output) in enumerate(zip(products, node.outputs, strict=True)):
        output.name = f"{name}.{first.kernel}_{index}"
        replace(product.result, output)
