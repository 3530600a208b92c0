"""Our quantizers as functions. Each computes in float32 and returns the type it was given.

A `TorchFunctionMode` sees each as one call, which is how `quantize` and export tell them apart
from the arithmetic inside.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from qonnx_core.placement.grids import SMALLEST_STEP
from qonnx_torch._support.devices import beside


def pact_spacing(low: Tensor, high: Tensor, levels: int) -> Tensor:
    span = high - low
    return (span / beside(span, levels - 1)).clamp(min=SMALLEST_STEP)


def pact(
    x: Tensor, low: Tensor, high: Tensor, levels: int, nearest: bool, clip_gradient: bool
) -> Tensor:
    """`levels` evenly spaced values from `low` to `high`, which broadcast against `x`."""
    if has_torch_function((x, low, high)):
        arguments = (x, low, high, levels, nearest, clip_gradient)
        return handle_torch_function(pact, (x, low, high), *arguments)
    return _Pact.apply(x, low, high, levels, nearest, clip_gradient)


def fake_quantize(x: Tensor, scale: Tensor, qmin: Tensor, qmax: Tensor, name: str) -> Tensor:
    """ONNX's QuantizeLinear and DequantizeLinear, with a straight-through gradient.

    `name` tells this quantizer from the others of its module, in the file and in reports.
    """
    if has_torch_function((x, scale)):
        return handle_torch_function(fake_quantize, (x, scale), x, scale, qmin, qmax, name)
    return _FakeQuantize.apply(x, scale, qmin, qmax)


def fake_quantize_blocks(
    weight: Tensor, scale: Tensor, qmin: int, qmax: int, axis: int, block: int
) -> Tensor:
    """The same for a matrix with a scale for each `block` along `axis`. The last may be short."""
    if has_torch_function((weight, scale)):
        arguments = (weight, scale, qmin, qmax, axis, block)
        return handle_torch_function(fake_quantize_blocks, (weight, scale), *arguments)
    bounds = beside(scale, qmin), beside(scale, qmax)
    if weight.shape[axis] % block:
        steps = scale.repeat_interleave(block, axis).narrow(axis, 0, weight.shape[axis])
        return _FakeQuantize.apply(weight, steps, *bounds)
    blocks = weight.unflatten(axis, (-1, block))
    return _FakeQuantize.apply(blocks, scale.unsqueeze(axis + 1), *bounds).reshape(weight.shape)


def round_and_clip(
    x: Tensor, scale: Tensor, qmin: Tensor, qmax: Tensor, for_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """The rounded values and, for a gradient, by how many steps each was clipped.

    On a CPU, boolean masks and a clamp between two tensors are not vectorized. These calls are.
    """
    steps = (x.float() / scale).round_()
    clipped = (steps.clamp_min(qmin) if for_gradient else steps.clamp_min_(qmin)).clamp_max_(qmax)
    excess = steps.sub_(clipped) if for_gradient else None
    return clipped.mul_(scale).to(x.dtype), excess


def where_between(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """`grad` in float32 where `low < x < high`, and 0 elsewhere, in one pass."""
    return torch.ops.aten.hardtanh_backward(grad.float(), x, low, high)


class _Pact(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        low: Tensor,
        high: Tensor,
        levels: int,
        nearest: bool,
        clip_gradient: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, low, high)
        ctx.clip_gradient = clip_gradient
        spacing = pact_spacing(low, high, levels)
        steps = (x.float() - low) / spacing
        codes = (steps + 0.5 if nearest else steps).floor().clamp(0, levels - 1)
        return (codes * spacing + low).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, high = ctx.saved_tensors
        below, above = x.float() < low, x.float() >= high
        to_x = torch.where(below | above, 0, grad) if ctx.clip_gradient else grad
        to_low = to_high = None
        if ctx.needs_input_grad[1]:
            to_low = torch.where(below, grad.float(), 0).sum_to_size(low.shape)
        if ctx.needs_input_grad[2]:
            to_high = torch.where(above, grad.float(), 0).sum_to_size(high.shape)
        return to_x, to_low, to_high, None, None, None


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, qmin: Tensor, qmax: Tensor) -> Tensor:
        result, excess = round_and_clip(x, scale, qmin, qmax, ctx.needs_input_grad[0])
        ctx.save_for_backward(excess)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return where_between(grad, ctx.saved_tensors[0], -0.5, 0.5).to(grad.dtype), None, None, None
