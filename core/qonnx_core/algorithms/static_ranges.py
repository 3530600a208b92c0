"""Tell from the statistics whether calibrated ranges can serve a model's Linear layers.

In a language model, a few tokens have values up to thousands of times those of the rest. One range
for all tokens then leaves the typical one a few levels, whatever factors its channels get.
"""

import math

import numpy as np

from qonnx_core.algorithms.statistics import LayerStatistics, Statistics
from qonnx_core.placement.graph import Kind
from qonnx_core.placement.planner import Placement

# The least predicted SQNR in dB. Each logit of a language model counts, since tokens are drawn
# from them. Other models shrug off most of a layer's noise, and mixed precision mends the rest.
_FOR_LANGUAGE_MODELS, _FOR_OTHERS = 25, 0


def needs_blocks(placement: Placement, seen: Statistics) -> bool:
    options = placement.options
    fits = options.activation_bits == 8 and options.weight_bits <= 8
    if not (fits and options.target.multiplies_in_blocks):
        return False
    static = {
        placement.layers[node.key].name
        for node, rule in placement.rules.items()
        if node.kind is Kind.LINEAR and rule.mode == "static" and rule.activation_bits == 8
    }
    noise = sum(_typical_noise(seen.layers[name]) for name in static & seen.layers.keys())
    least = _FOR_LANGUAGE_MODELS if _predicts_tokens(placement) else _FOR_OTHERS
    return noise > math.pow(10, -least / 10)


def _typical_noise(seen: LayerStatistics) -> float:
    """As a share of the median row's result, after SmoothQuant's usual square root."""
    peaks = seen.peaks.first.max(0).astype(np.float64)
    gains = np.einsum("goc,goc->c", seen.matrix, seen.matrix)
    noise = (gains * peaks).sum() * peaks.max() / 127**2 / 12
    return float(noise / seen.typical_power) if seen.typical_power else 0


def _predicts_tokens(placement: Placement) -> bool:
    """Whether a Linear gives a score for each row of an embedding."""
    weights = [(node.operator, node.kind, node.weight) for node in placement.nodes if node.weight]
    tables = {(w.output_channels, w.size) for name, _, w in weights if name == "Embedding"}
    return any(
        (w.output_channels, w.size) in tables for _, kind, w in weights if kind is Kind.LINEAR
    )
