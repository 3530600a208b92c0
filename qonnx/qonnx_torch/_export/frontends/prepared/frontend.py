"""The frontend for models with observers and fake quantizers."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from qonnx_torch._export.frontends.base import Frontend
from qonnx_torch._export.frontends.known_grids import (
    AffineParameters,
    ParameterReader,
    per_channel,
    per_tensor,
)
from qonnx_torch._export.frontends.prepared.fake_quantize import DECOMPOSITIONS
from qonnx_torch._export.frontends.prepared.observers import freeze_observers


class Prepared(Frontend):
    def prepare(self) -> None:
        self.context.notes += freeze_observers(self.context.model)

    def decompositions(self) -> Mapping[str, Callable[..., Any]]:
        return DECOMPOSITIONS

    def weight_parameters(self) -> Mapping[str, ParameterReader]:
        return {
            "fake_quantize_per_tensor_affine": per_tensor,
            "fake_quantize_per_channel_affine": per_channel,
            "_fake_quantize_learnable_per_tensor_affine": _learnable_per_tensor,
            "_fake_quantize_learnable_per_channel_affine": _learnable_per_channel,
            "fused_moving_avg_obs_fake_quant": _with_observer,
        }


def _learnable_per_tensor(x: Tensor, scale: Tensor, zero: Tensor, *_: Any) -> AffineParameters:
    return AffineParameters(scale, zero.round())


def _learnable_per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, *_: Any
) -> AffineParameters:
    return AffineParameters(scale, zero.round(), axis)


def _with_observer(*args: Any, **_: Any) -> AffineParameters | None:
    is_enabled, scale, zero_point, axis = (args[index] for index in (2, 5, 6, 10))
    return AffineParameters(scale, zero_point, axis) if is_enabled else None
