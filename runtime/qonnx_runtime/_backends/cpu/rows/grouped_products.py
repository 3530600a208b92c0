"""Give products of floats with dequantized weights to `GroupedLinear`, which keeps them packed."""

import functools
import os

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import first_input, operand
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.cpu.rows.dequantized import PRODUCTS, weights_of
from qonnx_runtime._backends.cpu.rows.product import Activation, Product, product_fusion
from qonnx_runtime._backends.matching.probe import keeps_bits
from qonnx_runtime._backends.matching.reasons import IN_FLOAT, fixed, present, require

# What makes each type's codes unsigned.
_SHIFTS = {"uint4": 0, "int4": 8, "uint8": 0, "int8": 128}
# The kernel's groups are multiples of the first, up to the second.
_GROUP_UNIT, _LARGEST_GROUP = 8, 1 << 16
# onnxruntime shares a product's channels among its threads. One that gets fewer sums in other runs.
_LEAST_SHARE = 80
_PROBE = """probe (float[n, k] x, int8[a, b] codes, float[c] bias) => (float[n, c] y)
<float scale = {0.3}> {
    weights = DequantizeLinear (codes, scale)
    y = Gemm <transB = %d> (x, weights, bias)
}"""


def _read(node: ir.Node, backend: Backend) -> Product:
    """With `same_bits`, only one that onnxruntime sums in an order that we know."""
    product = _product(node, in_order=backend.same_bits)
    if backend.same_bits:
        threads, transposed = (
            backend.threads or os.cpu_count() or 1,
            node.attributes.get_int("transB", 0),
        )
        depth, width = product.attributes["depth"], product.width
        # The kernel knows no other remainders.
        is_usual = depth % 8 == 0 and width % 4 < 2 if transposed else depth % 4 == 0
        is_wide = width >= _LEAST_SHARE * threads
        require(is_usual and is_wide and _sums_as_we_do(threads, transposed), IN_FLOAT)
    return product


def _product(node: ir.Node, in_order: bool) -> Product:
    weights, attributes = present(weights_of(node), IN_FLOAT), node.attributes
    require(attributes.get_float("alpha", 1) == 1, "it has a factor alpha")
    activation = Activation.RELU if "activation" in attributes else Activation.NONE
    weights = weights.transposed() if attributes.get_int("transB") else weights
    depth, width = weights.codes.shape
    # Adding -0 changes no bit.
    bias = fixed(node.inputs[2], "bias") if operand(node, 2) else np.full(width, -0.0, np.float32)
    require(bias.shape in ((width,), (1, width)), "its bias is not one row")
    groups, group = len(weights.scale), weights.block[0]
    if groups == 1:
        group = depth + -depth % _GROUP_UNIT
    fits = weights.scale.shape[1] in (1, width) and group % _GROUP_UNIT == 0
    require(fits and group <= _LARGEST_GROUP, "our kernels do not take its weights' groups")

    shift = np.uint8(_SHIFTS[weights.codes.dtype.name])
    codes, zero = (_as_bytes(x) + shift for x in (weights.codes, weights.zero))
    bits = 4 if codes.max() < 16 else 8
    order = 1 + bool(attributes.get_int("transB")) if in_order else 0
    scale, zero = (np.broadcast_to(x, (groups, width)) for x in (weights.scale, zero))
    return Product(
        node,
        "GroupedLinear",
        first_input(node),
        _nibbles(codes) if bits == 4 else codes,
        [scale, zero, bias.ravel()],
        (),
        {"depth": depth, "group": group, "bits": bits, "in_order": order},
        node.outputs[0],
        activation=activation,
    )


def _as_bytes(codes: np.ndarray) -> np.ndarray:
    """In two's complement. ml_dtypes' own conversion is slow."""
    stored = codes.view(np.uint8)
    if codes.dtype.name == "int4":
        return ((stored ^ 8) & 15) - np.uint8(8)
    return stored & 15 if codes.dtype.name == "uint4" else stored


def _nibbles(codes: np.ndarray) -> np.ndarray:
    """Each 8 rows make 4, of which the first four are the lower halves."""
    if missing := -len(codes) % 8:
        codes = np.pad(codes, ((0, missing), (0, 0)))
    halves = codes.reshape(-1, 2, 4, codes.shape[1])
    return (halves[:, 0] | halves[:, 1] << 4).reshape(-1, codes.shape[1])


@functools.cache
def _sums_as_we_do(threads: int, transposed: int) -> bool:
    """Whether this onnxruntime, on this CPU, gives the bits of the kernel's `in_order`."""
    random, depth, width = np.random.default_rng(0), 520, _LEAST_SHARE * threads + 1
    constants = {
        "codes": random.integers(
            -128, 128, (width, depth) if transposed else (depth, width), np.int8
        ),
        "bias": random.standard_normal(width, np.float32),
    }
    sizes = (1,) * 8 + (2, 19)
    calls = ({"x": random.standard_normal((rows, depth), np.float32)} for rows in sizes)
    step = product_fusion("Gemm", "", lambda node, _: _product(node, in_order=True))
    return keeps_bits(step, _PROBE % transposed, calls, constants, threads)


grouped_products = product_fusion(" ".join(PRODUCTS), "GroupedLinear", _read)
