"""Weights behind a DQ, which onnxruntime computes again on every run."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import Builder, constant, operand, remove_if_unused
from qonnx_core.graph.traits import ONNXRUNTIME_DOMAINS
from qonnx_runtime._backends.matching.forms import made_by, maker

PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm")
_CODES = ("uint4", "int4", "uint8", "int8")
# Larger models keep their DQ nodes, which need not all be in memory at once.
_MOST_FLOAT_BYTES = 1 << 30


@dataclass(frozen=True)
class Weights:
    """A DQ of constants. Its scales and zero points have two axes, as its codes do."""

    codes: np.ndarray
    scale: np.ndarray
    zero: np.ndarray
    # How many codes along each axis share a scale.
    block: tuple[int, int]

    def transposed(self) -> "Weights":
        return Weights(self.codes.T, self.scale.T, self.zero.T, (self.block[1], self.block[0]))

    def floats(self) -> np.ndarray:
        result = self.codes.astype(np.float32)
        for combine, numbers in ((np.subtract, self.zero), (np.multiply, self.scale)):
            spread = numbers.astype(np.float32)
            for axis, size in enumerate(result.shape):
                if spread.shape[axis] not in (1, size):
                    spread = spread.take(np.arange(size) // self.block[axis], axis)
            with np.errstate(all="ignore"):
                combine(result, spread, out=result)
        return result


def dequantize_once(graph: ir.Graph) -> int:
    """Keep onnxruntime's own product, and so its bits. Return how many weights became floats."""
    found = {node.inputs[1]: weights for node in graph if (weights := weights_of(node))}
    if 4 * sum(weights.codes.size for weights in found.values()) > _MOST_FLOAT_BYTES:
        return 0
    for value, weights in found.items():
        assert value is not None
        last = maker(value)
        builder = Builder(last, str(value.name))
        # Given a constant itself, onnxruntime would pack it, and sum in another order.
        floats = builder.node(
            "Identity", "Identity", [builder.constant("floats", weights.floats())]
        )
        for node, place in list(value.uses()):
            node.replace_input_with(place, floats)
        remove_if_unused(last)
    return len(found)


def weights_of(node: ir.Node) -> Weights | None:
    """The second input of a float product, if that is a DQ of constants."""
    is_product = node.op_type in PRODUCTS and node.domain in ONNXRUNTIME_DOMAINS
    return _read_weights(node.inputs[1]) if is_product else None


def _read_weights(value: ir.Value | None) -> Weights | None:
    if (node := made_by(value, "Sum", "Transpose")) is not None and len(node.inputs) == 1:
        weights = _read_weights(node.inputs[0])
        order = list(node.attributes.get_ints("perm") or ())
        swaps = node.op_type == "Transpose" and order != [0, 1]
        return weights.transposed() if weights and swaps else weights
    if (node := made_by(value, "DequantizeLinear", also="block_size")) is None:
        return None
    codes, scale, zero = (constant(operand(node, place)) for place in range(3))
    if codes is None or codes.ndim != 2 or not codes.size or codes.dtype.name not in _CODES:
        return None
    if scale is None or (zero is None and operand(node, 2)):
        return None
    axis, block = node.attributes.get_int("axis", 1) % 2, node.attributes.get_int("block_size")
    sizes = list(codes.shape)
    if block:
        sizes[axis], sizes[1 - axis] = block, 1
    elif scale.size > 1:
        sizes[axis] = 1
    shape = tuple(-(-size // part) for size, part in zip(codes.shape, sizes, strict=True))
    zero = np.zeros(scale.shape, codes.dtype) if zero is None else zero
    fits = scale.shape == shape if block else scale.ndim <= 1 and scale.size == shape[0] * shape[1]
    if not fits or zero.size != scale.size:
        return None
    return Weights(codes, scale.reshape(shape), zero.reshape(shape), (sizes[0], sizes[1]))
