"""A product with a constant matrix, the steps after it that its kernel takes over, and its node."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import constant, operand
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.rows.layouts import around_rows
from qonnx_runtime._backends.cpu.rows.row_quantizer import (
    RowQuantizer,
    no_quantizer,
    read_quantizer,
)
from qonnx_runtime._backends.inference.sizes import sizes_of
from qonnx_runtime._backends.matching.chain import Chain
from qonnx_runtime._backends.matching.forms import maker, matches
from qonnx_runtime._backends.matching.patterns import Match, Op, Step, fusion
from qonnx_runtime._backends.matching.reasons import noting_reason
from qonnx_runtime._backends.matching.substitute import Input, name_of, substitute

MOST_RESULTS = 8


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
    parameters: list[np.ndarray]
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
        return self.kernel in ("Linear", "GroupedLinear", "BlockLinear")

    def can_share_a_node(self, other: "Product") -> bool:
        kinds = [(p.kernel, p.x, p.operands, p.attributes, p.activation) for p in (self, other)]
        is_plain = self.gives_floats and self.residual is None and other.residual is None
        return is_plain and kinds[0] == kinds[1] and len(self.weights) == len(other.weights)


def product_fusion(op_types: str, kernel: str, read: Callable[[ir.Node, Backend], Product]) -> Step:
    @fusion(Op(op_types), kernel)
    def step(found: Match, backend: Backend) -> None:
        products = [first := _extended(read(found.node, backend), backend)]
        # Those on one input, as the projections of attention, prepare it once.
        for node in first.x.consumers():
            if node is not found.node and node.graph is found.node.graph:
                with noting_reason(node):
                    if matches(node, *op_types.split()):
                        products.append(_extended(read(node, backend), backend))
        _write([first, *filter(first.can_share_a_node, products[1:])][:MOST_RESULTS])

    return step


def _extended(product: Product, backend: Backend) -> Product:
    """Each step rounds as its own node would. Only GELU and a line have other bits."""
    if product.kernel.startswith("Linear"):
        # A Gemm takes only matrices, and this kernel any rank.
        product.x, product.result = around_rows(product.x, product.result)
    if not product.gives_floats:
        return product
    chain = Chain(product.result, product.width)
    if product.bias is None and product.activation == Activation.NONE:
        product.bias = chain.take_numbers("Add")
    if product.kernel == "Linear" and not backend.same_bits:
        _take_line(product, chain)
    if chain.take("Relu"):
        product.activation = Activation.RELU
    elif not backend.same_bits and product.activation == Activation.NONE:
        _take_gelu(product, chain)
    if chain.is_at("Add") and _is_residual(other := chain.other_operand(), chain.value):
        product.residual = other
        chain.advance()
    product.result = chain.value
    if product.kernel == "Linear" and (found := read_quantizer(chain, backend)):
        product.kernel, (product.quantizer, product.result) = "LinearToCodes", found
    return product


def _take_line(product: Product, chain: Chain) -> None:
    """A factor and an offset for each channel, as of a BatchNorm, join the scale and the bias."""
    if (slope := chain.take_numbers("Mul")) is not None:
        product.parameters[0] = product.parameters[0] * slope
        product.bias = None if product.bias is None else product.bias * slope
    if (offset := chain.take_numbers("Add")) is not None:
        product.bias = offset if product.bias is None else product.bias + offset


def _is_residual(other: ir.Value | None, result: ir.Value) -> bool:
    """The kernel broadcasts all axes but the last. That is slow, so it must not be expected."""
    a, b = sizes_of(other), sizes_of(result)
    if not a or not b or len(a) != len(b) or a[-1] != b[-1]:
        return False
    return all((one == 1) == (two == 1) for one, two in zip(a, b, strict=True))


def _take_gelu(product: Product, chain: Chain) -> None:
    if (node := chain.is_at("Gelu", "BiasGelu", "FastGelu")) is None:
        return
    if (own := operand(node, 1)) is not None:
        bias = constant(own)
        if product.bias is not None or bias is None or bias.shape != (product.width,):
            return
        product.bias = bias
    by_tanh = node.op_type == "FastGelu" or node.attributes.get_string("approximate") == "tanh"
    product.activation = Activation.TANH_GELU if by_tanh else Activation.GELU
    chain.advance()


def _write(products: Sequence[Product]) -> None:
    def joined(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays, -1) if arrays[1:] else arrays[0]

    first, widths = products[0], [product.width for product in products]
    quantizer = first.quantizer or no_quantizer(sum(widths))
    # Adding -0 changes no bit, not even that of a zero's sign.
    biases = [np.full(p.width, -0.0, np.float32) if p.bias is None else p.bias for p in products]
    inputs: list[Input] = [first.x, joined(*(p.weights for p in products)), joined(*biases)]
    inputs += [quantizer.factors, *map(joined, *(p.parameters for p in products)), *first.operands]
    inputs += [] if first.residual is None else [first.residual]
    attributes: dict[str, Any] = {"results": len(widths), "widths": widths}
    attributes["activation"] = int(first.activation)
    attributes |= first.attributes | (quantizer.attributes if first.quantizer else {})
    # A residual may be computed after the product's own node.
    anchor = first.node if first.residual is None else maker(first.result)
    results = [product.result for product in products]
    substitute(results, first.kernel, inputs, attributes, name_of(first.node), anchor)
