"""The frontend for the Q and DQ operators that pt2e's `convert_pt2e` puts into a graph."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qonnx_torch._export.frontends.arithmetic import Number, along
from qonnx_torch._export.frontends.base import Context, Frontend, Outputs
from qonnx_torch._export.frontends.known_grids import (
    ParameterReader,
    per_channel,
    per_tensor,
)
from qonnx_torch._support.trees import any_traced


class Pt2e(Frontend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # The codes are held too, so that their id is not used again.
        self._dequantized: dict[tuple[int, float, int], tuple[Tensor, Tensor]] = {}

    def call(self, forward: Callable[[], Outputs], check: bool) -> Outputs:
        try:
            return forward()
        finally:
            self._dequantized.clear()

    def decompositions(self) -> Mapping[str, Callable[..., Any]]:
        return {
            "quantized_decomposed::quantize_per_tensor": _quantize,
            "quantized_decomposed::dequantize_per_tensor": self._dequantize_once,
            "quantized_decomposed::quantize_per_channel": _quantize_per_channel,
            "quantized_decomposed::dequantize_per_channel": _dequantize_per_channel,
            "quantized_decomposed::choose_qparams": _choose_scale,
        }

    def weight_parameters(self) -> Mapping[str, ParameterReader]:
        return {
            "quantized_decomposed::dequantize_per_tensor": per_tensor,
            "quantized_decomposed::dequantize_per_channel": per_channel,
        }

    def _dequantize_once(
        self, codes: Tensor, scale: Number, zero_point: Number, *_: Any, **__: Any
    ) -> Tensor:
        """pt2e dequantizes once for each reader, but those are one quantizer."""
        if any_traced((scale, zero_point)):
            return _dequantize(codes, scale, zero_point)
        key = id(codes), float(scale), int(zero_point)
        if key not in self._dequantized:
            self._dequantized[key] = codes, _dequantize(codes, scale, zero_point)
        return self._dequantized[key][1].clone()


def _quantize(
    x: Tensor, scale: Number, zero_point: Number, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    # These operators take the reciprocal in float64.
    inverse = (1 / torch.as_tensor(scale, dtype=torch.float64)).float()
    return ((x * inverse).round() + _as_float(zero_point)).clamp(low, high).to(dtype)


def _dequantize(codes: Tensor, scale: Number, zero_point: Number) -> Tensor:
    return (codes.float() - _as_float(zero_point)) * _as_float(scale)


def _quantize_per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    scale, zero_point = (along(n, axis, x.ndim) for n in (scale, zero_point))
    return ((x * (1 / scale)).round() + zero_point).clamp(low, high).to(dtype)


def _dequantize_per_channel(
    codes: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, *_: Any, **__: Any
) -> Tensor:
    shift = 0 if zero_point is None else along(zero_point, axis, codes.ndim)
    return ((codes.float() - shift) * along(scale, axis, codes.ndim)).float()


def _choose_scale(x: Tensor, low: int, high: int, eps: float, *_: Any) -> tuple[Tensor, Tensor]:
    least, most = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = ((most - least) / float(high - low)).clamp(min=eps)
    return scale.reshape(1), (low - (least / scale).round()).clamp(low, high).reshape(1)


def _as_float(number: Number) -> Tensor:
    return torch.as_tensor(number).float().reshape(())
