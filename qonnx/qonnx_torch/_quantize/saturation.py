"""Keep each layer right on x86 CPUs without VNNI, which add pairs of products in 16 bits.

The largest input code, times the sum of two weight codes, must fit. Either side can give way,
and a trial on real data decides how much each does.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qonnx_torch._quantize.histogram import Histogram
from qonnx_torch._quantize.operators import by_position, classify, has_site
from qonnx_torch._quantize.placement import Activation, Layer, Placement
from qonnx_torch._quantize.quantizers import quantize_activation, quantize_weight
from qonnx_torch._quantize.sites import current_site

INT16_MAX = 32767
# All on the weights, half a bit each, and all on the input.
_TOPS = (255, 180, 127)


def weight_limits(layer: Layer, largest_code: int, top: int) -> Tensor:
    """The largest code and the largest pair for `layer`, if its input has codes up to `top`."""
    unlimited = 2 * largest_code + 1
    runs_in_bytes = largest_code <= 127 and top <= 255 and not layer.is_depthwise
    return torch.tensor(
        [largest_code, min(INT16_MAX // top, unlimited) if runs_in_bytes else unlimited]
    )


class SaturationTrial:
    """A handler for `sites.handled_by` that measures what each choice would cost."""

    def __init__(
        self, placement: Placement, histograms: dict[Activation, Histogram], largest_code: int
    ) -> None:
        self._layers = placement.layers
        self._histograms = histograms
        self._largest_code = largest_code
        self._errors: dict[Activation, Tensor] = defaultdict(lambda: torch.zeros(len(_TOPS)))

    def best_tops(self) -> dict[Activation, int]:
        return {source: _TOPS[int(errors.argmin())] for source, errors in self._errors.items()}

    def __call__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operator, kind = classify(func, kwargs)
        layer = self._layers.get(current_site(operator).identity) if has_site(kind) else None
        result = func(*args, **kwargs)
        if layer is None or layer.has_rounded_weight or layer.is_depthwise:
            return result
        (x, weight, *rest), kwargs = by_position(args, kwargs)
        spread = result.float().var(correction=0).clamp(min=torch.finfo(torch.float32).tiny)
        for source in layer.sources:
            if not isinstance(source, Activation):
                continue
            for index, top in enumerate(_TOPS):
                bounds = self._histograms[source].best_range(top).to(x.device)
                limits = weight_limits(layer, self._largest_code, top).to(x.device)
                rounded = quantize_activation(x, bounds, torch.tensor(top, device=x.device))
                trial = func(rounded, quantize_weight(weight, limits), *rest, **kwargs)
                self._errors[source][index] += float(
                    (trial - result).float().pow(2).mean() / spread
                )
        return result
