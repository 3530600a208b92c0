"""Tell the user what `quantize` did."""

import math
from collections import Counter
from collections.abc import Iterable

from torch import nn

from qonnx_core.text import listed
from qonnx_torch._quantize.checkpoints import state

_WITH_MATRICES = (nn.modules.conv._ConvNd, nn.Linear, nn.Embedding, nn.RNNBase, nn.Bilinear)


def summarize(model: nn.Module, batches: int) -> str:
    recipes = list(state.recipes(model))
    layers = [(m, name, layer) for _, m, r in recipes for name, layer in r["layers"].items()]
    activations = [(m, name, a) for _, m, r in recipes for name, a in r["activations"].items()]
    tops = [int(state.get_top(module, name)) for module, name, _ in activations]
    headrooms = [state.get_tensor(module, name, "headroom") for module, name, _ in layers]
    levels = [
        2 ** layer["weight_bits"] if headroom is None else min(2**15 // int(headroom), 256)
        for (*_, layer), headroom in zip(layers, headrooms, strict=True)
        if layer["weight_bits"]
    ]
    factors = (state.get_tensor(module, name, "smoothing") for module, name, _ in layers)
    lines = [
        f"Quantized {len(layers)} layers of {type(model).__name__}, "
        f"calibrated on {batches} batch{'' if batches == 1 else 'es'}.",
        f"  weights      {_bits(levels)}",
        f"  activations  {_bits(top + 1 for top in tops)}",
    ]
    counts = {
        "learned ranges": sum(a["is_learned"] for *_, a in activations),
        "dynamic layers": sum(layer["dynamic_top"] > 0 for *_, layer in layers),
        "smoothed layers": sum(f is not None and bool((f != 1).any()) for f in factors),
    }
    if any(counts.values()):
        lines.append(
            f"  with         {', '.join(f'{n} {text}' for text, n in counts.items() if n)}"
        )
    if any(headroom is not None for headroom in headrooms):
        lines.append("  Fractions of a bit are given up so that no CPU's integer kernels saturate.")
    # Attention runs the weights of its children itself.
    inner = {
        id(m.out_proj)
        for _, m, r in recipes
        if isinstance(m, nn.MultiheadAttention) and r["layers"]
    }
    if left := [
        path or type(module).__name__
        for path, module, recipe in recipes
        if isinstance(module, _WITH_MATRICES) and not recipe["layers"] and id(module) not in inner
    ]:
        lines.append(f"  In float, or not run in eval mode: {listed(left, 4)}.")
    return "\n".join(lines)


def _bits(levels: Iterable[int]) -> str:
    counts = Counter(round(math.log2(count), 1) for count in levels)
    parts = [f"{count} at {bits:g} bits" for bits, count in sorted(counts.items(), reverse=True)]
    return ", ".join(parts) or "none added"
