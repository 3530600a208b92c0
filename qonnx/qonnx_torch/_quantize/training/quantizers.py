"""From stored ranges and live weights to the grids that `quantize` rounds to."""

from typing import Any

import torch
from torch import Tensor

from qonnx_core.scheme.saturation import INT16_MAX
from qonnx_torch._layers.dynamic import quantize_dynamically
from qonnx_torch._layers.functional import SMALLEST_STEP, fake_quantize, pact

# SAWB (Choi et al., arXiv 1807.06964) clips at `a * rms(w) - b * mean(|w|)`. With these a and b
# for each bit width, that is close to the clip with the least squared error.
_SAWB = {2: (3.12, 2.064), 3: (7.509, 6.892), 4: (12.68, 12.80)}


def quantize_activation(
    x: Tensor, bounds: Tensor, top: Tensor | int, name: str = "", symmetric: bool = False
) -> Tensor:
    """Round to the codes 0 to `top`, spread over `bounds` such that zero is one of them.

    If `symmetric`, they also stay within int8 when they are counted from zero's code.
    """
    low, high = bounds.detach().float().unbind()
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = ((high - low) / top).clamp(min=SMALLEST_STEP)
    if symmetric:
        scale = torch.maximum(scale, torch.maximum(high / 127, -low / 128))
    qmin = (low / scale).round()
    qmax = top + qmin
    if symmetric:
        qmax = qmax.clamp(max=127)
        # All of int8 needs no Clip in the file.
        qmin = torch.where(qmin.new_tensor(255) == top, -128, qmin)
    if bounds.requires_grad and torch.is_grad_enabled():
        return _Learned.apply(x, bounds, scale, qmin, qmax)
    return fake_quantize(x, scale, qmin, qmax, name)


class _Learned(torch.autograd.Function):
    """PACT's gradients: each bound gets those of the values beyond it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bounds: Tensor, scale: Tensor, qmin: Tensor, qmax: Tensor
    ) -> Tensor:
        steps = (x.float() / scale).round_()
        clipped = steps.clamp(qmin, qmax)
        ctx.save_for_backward(steps.sub_(clipped).sign_().to(torch.int8))
        return clipped.mul_(scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        side = ctx.saved_tensors[0].to(grad.dtype)
        signed = grad * side
        beyond = signed * side
        both, difference = beyond.sum(dtype=torch.float32), signed.sum(dtype=torch.float32)
        to_bounds = torch.stack([both - difference, both + difference]) / 2
        return grad - beyond, to_bounds, None, None, None


def quantize_input_dynamically(x: Tensor, top: int) -> Tensor:
    return _Dynamic.apply(x, top)


class _Dynamic(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, top: int) -> Tensor:
        wide = x.float()
        return quantize_dynamically(wide, wide, top, "").to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def quantize_weight(
    weight: Tensor, bits: int, headroom: Tensor | int | None = None, axis: int = 0
) -> Tensor:
    """Round each output channel symmetrically, so that BatchNorm folds into its scale alone.

    With `headroom`, the sum of two codes times an input code up to that fits 16 bits.
    """
    rows = weight.detach().float().movedim(axis, 0).flatten(1)
    largest, shape = rows.abs().amax(1), (-1, *[1] * (weight.ndim - 1 - axis))
    if bits in _SAWB:
        clip = _sawb_clip(rows, largest, *_SAWB[bits]).reshape(shape)
        return pact(weight, -clip, clip, 2**bits, True, False)
    largest_code = 2 ** (bits - 1) - 1
    scale = largest / largest_code
    if headroom is not None:
        largest_pair = INT16_MAX // torch.as_tensor(headroom).float().round()
        count = min(2, rows.shape[1])
        pairs = (side.topk(count)[0].relu().sum(1) for side in (rows, -rows))
        # Rounding can add a half to each of the two.
        scale = torch.maximum(scale, torch.maximum(*pairs) / (largest_pair - 0.99))
    bound = scale.new_tensor(largest_code)
    scale = scale.clamp(min=SMALLEST_STEP).reshape(shape)
    return fake_quantize(weight, scale, -bound, bound, "weight")


def _sawb_clip(rows: Tensor, largest: Tensor, a: float, b: float) -> Tensor:
    # In float64, so that the order of the sums cannot reach the result's last bit.
    rows = rows.double()
    mean = rows.abs().mean(1)
    clip = torch.maximum(a * rows.square().mean(1).sqrt() - b * mean, mean)
    return torch.minimum(clip.float(), largest).clamp(min=16 * SMALLEST_STEP)
