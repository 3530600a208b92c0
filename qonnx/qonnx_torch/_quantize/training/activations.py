"""Round an activation, with gradients. The core's `grids.py` has the grid."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qonnx_core.placement.grids import SMALLEST_STEP
from qonnx_torch._layers.dynamic import quantize_dynamically, quantize_in_blocks
from qonnx_torch._layers.functional import fake_quantize, where_between
from qonnx_torch._support.devices import beside

# A value halfway between two levels still lies within the range.
_HALF_STEP = 0.5001


def quantize_activation(
    x: Tensor, bounds: Tensor, max_code: Tensor | int, name: str = "", symmetric: bool = False
) -> Tensor:
    """Round to the codes 0 to `max_code`, spread over `bounds` such that zero is one of them.

    If `symmetric`, they also stay within int8 when they are counted from zero's code.
    """
    low, high = bounds.detach().float().unbind()
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / beside(high, max_code)).clamp(min=SMALLEST_STEP)
    if symmetric:
        scale = torch.maximum(scale, torch.maximum(high / beside(high, 127), -low / 128))
    qmin = (low / scale).round()
    qmax = max_code + qmin
    if symmetric:
        qmax = qmax.clamp(max=127)
        # All of int8 needs no Clip in the file.
        qmin = torch.where(beside(qmin, 255) == max_code, -128, qmin)
    if bounds.requires_grad and torch.is_grad_enabled():
        return _Learned.apply(x, bounds, scale, qmin, qmax)
    return fake_quantize(x, scale, qmin, qmax, name)


class _Learned(torch.autograd.Function):
    """Each bound gets the gradients of the values beyond it, as in PACT, and its share of those of
    the rounding errors between the two, as in LSQ (Esser et al., arXiv 1902.08153).

    Without the second part, nothing but decay would pull a bound inwards.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bounds: Tensor, scale: Tensor, qmin: Tensor, qmax: Tensor
    ) -> Tensor:
        steps = x.float() / scale
        codes = steps.round().clamp_min_(qmin).clamp_max_(qmax)
        ctx.save_for_backward(steps.sub_(codes), qmin, qmax)
        return codes.mul_(scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        excess, qmin, qmax = ctx.saved_tensors
        inside = where_between(grad, excess, -_HALF_STEP, _HALF_STEP)
        sides = (-torch.inf, -_HALF_STEP), (_HALF_STEP, torch.inf)
        beyond = torch.stack([where_between(grad, excess, *side).sum() for side in sides])
        to_span = -(inside * excess).nansum() / (qmax - qmin)
        # A bound at zero stays there.
        to_bounds = beyond + to_span * torch.stack([qmin, qmax]).sign()
        return inside.to(grad.dtype), to_bounds, None, None, None


def quantize_input_dynamically(x: Tensor, max_code: int) -> Tensor:
    return _Dynamic.apply(x, lambda wide: quantize_dynamically(wide, wide, max_code, ""))


def quantize_input_in_blocks(x: Tensor, block: int) -> Tensor:
    return _Dynamic.apply(x, lambda wide: quantize_in_blocks(wide, int(x.shape[-1]), block, ""))


class _Dynamic(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
        return rounded(x.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
