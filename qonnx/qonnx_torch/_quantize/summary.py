"""Tell the user what `quantize` did."""

import math
from collections import Counter
from collections.abc import Iterable

from torch import nn

from qonnx_torch._quantize import state
from qonnx_torch._quantize.placement import Placement

_WITH_MATRICES = (nn.modules.conv._ConvNd, nn.Linear, nn.Embedding, nn.RNNBase, nn.Bilinear)


def summarize(model: nn.Module, placement: Placement, batches: int) -> str:
    layers = [layer for layer in placement.layers.values() if layer.name]
    limits = [state.get_weight_limits(layer.module, layer.name).tolist() for layer in layers]
    tops = [int(state.get_activation(a.module, a.name)[1]) for a in placement.activations]
    lines = [
        f"Quantized {len(placement.layers)} layers of {type(model).__name__}, "
        f"calibrated on {batches} batch{'' if batches == 1 else 'es'}.",
        f"  weights      {_bits(min(2 * code, pair) + 1 for code, pair in limits)}",
        f"  activations  {_bits(top + 1 for top in tops)}",
    ]
    if any(pair < 2 * code for code, pair in limits) or any(top in (127, 180) for top in tops):
        lines.append("  Fractions of a bit are given up so that no CPU's integer kernels saturate.")
    quantized = {id(layer.module) for layer in placement.layers.values()}
    if left := [
        path or type(module).__name__
        for path, module in model.named_modules()
        if isinstance(module, _WITH_MATRICES) and id(module) not in quantized
    ]:
        more = f" and {len(left) - 4} more" if len(left) > 4 else ""
        lines.append(f"  Not called as Conv or Linear in eval mode: {', '.join(left[:4])}{more}.")
    return "\n".join(lines)


def _bits(levels: Iterable[int]) -> str:
    counts = Counter(round(math.log2(count), 1) for count in levels)
    parts = [f"{count} at {bits:g} bits" for bits, count in sorted(counts.items(), reverse=True)]
    return ", ".join(parts) or "none added"
