"""A MatMulNBits that rounds its input in blocks."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qonnx_core.graph.edits import operand
from qonnx_core.graph.layers import rounds_in_blocks
from qonnx_core.scheme.blocks import BLOCK_SIZES
from qonnx_core.scheme.packing import unpack_codes
from qonnx_runtime._backends.backend import Backend
from qonnx_runtime._backends.matching.reasons import fixed, require


@dataclass(frozen=True)
class BlockLayer:
    """As the kernel BlockLinear takes it, with the channels last."""

    codes: np.ndarray
    scale: np.ndarray
    zero: np.ndarray
    bias: np.ndarray | None
    attributes: dict[str, int]


def read_block_layer(node: ir.Node, backend: Backend) -> BlockLayer:
    require(not backend.same_bits, "onnxruntime sums it in another order")
    require(rounds_in_blocks(node), "its input stays in float")
    get = node.attributes.get_int
    depth, width, bits, block = get("K", 0), get("N", 0), get("bits", 4), get("block_size", 0)
    require(bits in (4, 8) and block in BLOCK_SIZES, "our kernels do not take its blocks")
    require(operand(node, 4) is None, "its inputs are reordered")
    blocks, codes, scale = -(-depth // block), *(fixed(node.inputs[i], "weight") for i in (1, 2))
    sizes = width * blocks * block * bits // 8, width * blocks
    require(codes.size and (codes.size, scale.size) == sizes, "its weight has another size")
    zero = _zero_points(node, width, blocks, bits)
    bias = None if operand(node, 5) is None else fixed(node.inputs[5], "bias")
    require(bias is None or bias.shape == (width,), "its bias is not one row")
    rows = codes.reshape(width, -1)
    return BlockLayer(
        (_four_apart(rows) if bits == 4 else rows).T,
        scale.reshape(width, blocks).T,
        np.zeros((1, width), np.uint8) if zero is None else zero,
        bias,
        {"depth": depth, "block": block, "bits": bits, "has_zeros": int(zero is not None)},
    )


def _zero_points(node: ir.Node, width: int, blocks: int, bits: int) -> np.ndarray | None:
    """As [blocks, width]. None if each is the middle code."""
    if operand(node, 3) is None:
        return None
    packed = fixed(node.inputs[3], "zero point")
    is_whole = packed.dtype == np.uint8 and packed.size == width * -(-blocks * bits // 8)
    require(is_whole, "its zero points are no whole numbers")
    zero = unpack_codes(packed, bits).reshape(width, -1)[:, :blocks].T
    return None if (zero == 2 ** (bits - 1)).all() else zero


def _four_apart(rows: np.ndarray) -> np.ndarray:
    """From bytes that hold two neighbouring codes, to bytes whose codes lie four apart."""
    words = np.ascontiguousarray(rows).view("<u4")
    # Swap the two middle bytes, and then the two middle nibbles of each half.
    for mask, shift in ((0x0000FF00, 8), (0x00F000F0, 4)):
        differing = (words ^ words >> shift) & np.uint32(mask)
        words = words ^ differing ^ differing << shift
    return words.view(np.uint8)
