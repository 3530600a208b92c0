"""Float references for the kernels that average codes.

An average often lies exactly halfway between two codes. These kernels round such a tie to even,
some before they add the zero point and some after.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qonnx_torch._export.frontends.converted.formats import Format
from qonnx_torch._support.torch_internals import outside_the_trace

AVERAGES = {"mean", "interpolate"} | {
    f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)
}


def average(x: Tensor, format: Format, origin: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of the codes, counted from `origin`, rounded and dequantized."""
    shift = format.zero_point - origin
    steps = format.steps(x) + shift if shift else format.steps(x)
    whole = replace(format, scale=1.0, zero_point=origin).steps(function(steps))
    return (whole - shift if shift else whole) * format.scale


def find_origin(format: Format, kernel: Callable[..., Any], operands: Any, options: Any) -> int:
    """The code from which this kernel counts, on operands of this shape and layout."""
    if format.zero_point % 2 == 0:
        return format.zero_point

    def function(x: Tensor) -> Tensor:
        return kernel(x, *operands[1:], **options)

    with outside_the_trace():
        seeded = torch.Generator().manual_seed(0)
        # Enough values to meet ties, whatever the example's batch.
        sample = operands[0].shape[1:]
        noise = torch.randn(2 + 2**14 // max(sample.numel(), 1), *sample, generator=seeded)
        x = format.quantize(9 * format.scale * noise)
        real = function(x).dequantize()
        return min(
            (format.zero_point, 0),
            key=lambda origin: int(
                (average(x.dequantize(), format, origin, function) != real).sum()
            ),
        )
