"""onnxruntime's CUDA provider by itself, which runs every layer in float."""

from collections.abc import Iterator

import onnx_ir as ir

from qonnx_core.targets.target import INTEGER_OPERATORS, Target, code_type

_CODE_TYPES = (
    ir.DataType.UINT8,
    ir.DataType.INT8,
    ir.DataType.UINT4,
    ir.DataType.INT4,
    ir.DataType.FLOAT8E4M3FN,
    ir.DataType.FLOAT8E5M2,
)


class Cuda(Target):
    name = "cuda"
    provider = "CUDAExecutionProvider"

    def require_layer(
        self, weight_bits: int, input_bits: int, is_dynamic: bool, has_fixed_range: bool
    ) -> None:
        self._require_eight_bits(max(weight_bits, input_bits))

    def dequantizes_blocks(self, bits: int, has_short_block: bool) -> bool:
        return bits == 4

    def broken_rules(self, node: ir.Node) -> Iterator[str]:
        if node.op_type in INTEGER_OPERATORS:
            yield f"there is no {node.op_type} for it"
        if (dtype := code_type(node)) is not None and dtype not in _CODE_TYPES:
            yield f"its codes are {dtype.name.lower()}"
        if dtype is not None and dtype.bitwidth != 4 and node.attributes.get_int("block_size"):
            yield "its 8-bit codes are in blocks"
