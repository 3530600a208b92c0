"""The frontend for PyTorch's products on FP8 tensors and on packed weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qonnx_torch._export.frontends.base import Frontend


class ScaledProducts(Frontend):
    def decompositions(self) -> Mapping[str, Callable[..., Any]]:
        return {"_scaled_mm": _scaled_mm, "_weight_int8pack_mm": _weight_int8pack_mm}


def _scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    y = (input.float() * scale_a) @ (mat2.float() * scale_b)
    return (y if bias is None else y + bias).to(out_dtype or input.dtype)


def _weight_int8pack_mm(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, codes.to(x.dtype) * scales[:, None])
