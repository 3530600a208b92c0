"""The frontend for the weights that torchao's `quantize_` makes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qonnx_torch._export.frontends.base import Frontend
from qonnx_torch._export.frontends.known_grids import AffineParameters, ParameterReader


class Torchao(Frontend):
    def weight_parameters(self) -> Mapping[str, ParameterReader]:
        return {"torchao::dequantize_affine": _in_blocks}


def _in_blocks(
    x: Tensor, block: list[int], scale: Any, zero: Any, *_: Any, **__: Any
) -> AffineParameters | None:
    if scale.numel() in (1, len(x)) and list(block[1:]) == list(x.shape[1:]):
        return AffineParameters(scale, zero)
    return AffineParameters(scale, zero, 0, block[1]) if len(block) == 2 and block[0] == 1 else None
