"""Quantizers drawn at random give PyTorch's codes on both sides of every threshold."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from helpers import all_operators, eager, export, run_stock, threshold_probes

ROUNDINGS = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "half_even": torch.round,
    "half_up": lambda t: (t + 0.5).floor(),
    "half_down": lambda t: (t - 0.5).ceil(),
    "half_away": lambda t: t.sign() * (t.abs() + 0.5).floor(),
    "towards_zero": lambda t: t.int().float(),
}
# Each goes to steps, and back.
ORDERS = {
    "divide": (lambda t, span, n: t / (span / n), lambda k, span, n: k * (span / n)),
    "reciprocal": (lambda t, span, n: t * (n / span), lambda k, span, n: k / (n / span)),
    "unit_range": (lambda t, span, n: t / span * n, lambda k, span, n: k / n * span),
    "count_first": (lambda t, span, n: t * n / span, lambda k, span, n: k * span / n),
}
CLAMPS = {
    "clamp": torch.clamp,
    "min_max": lambda t, low, high: torch.max(torch.min(t, high), low),
    "where": lambda t, low, high: torch.where(t < low, low, torch.where(t > high, high, t)),
}


class Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        return function(x)


def nested(function, style):
    if style == "straight_through":
        return lambda x: x + (function(x) - x).detach()
    if style == "function":
        return lambda x: Apply.apply(x, function)
    return function


class Drawn(nn.Module):
    def __init__(self, bits, low, span, rounding, order, clamp, clamps_first, shifts, inner, outer):
        super().__init__()
        self.low, self.span = nn.Parameter(torch.tensor(low)), nn.Parameter(torch.tensor(span))
        self.n, self.clamps_first, self.shifts = 2**bits - 1, clamps_first, shifts
        self.choices = ROUNDINGS[rounding], ORDERS[order], CLAMPS[clamp], inner, outer

    def forward(self, x):
        return nested(self.snap, self.choices[-1])(x)

    def snap(self, x):
        rounding, (there, back), clamp, inner, _ = self.choices
        low, span, n = self.low, self.span, self.n
        origin = low if self.shifts else 0 * low
        least = there(low - origin, span, n).round()
        if self.clamps_first:
            x = clamp(x, origin + back(least, span, n), origin + back(least + n, span, n))
        k = nested(rounding, inner)(there(x - origin, span, n))
        return back(clamp(k, least, least + n), span, n) + origin


@st.composite
def quantizers(draw):
    channels = draw(st.sampled_from([1, 1, 3]))
    numbers = st.integers(-300, 100).map(lambda n: n / 100)
    spans = st.integers(30, 900).map(lambda n: n / 100)
    styles = st.sampled_from(["plain", "function", "straight_through"])
    return {
        "bits": draw(st.sampled_from([2, 3, 4, 5, 7, 8, 8, 9, 12, 16, 1])),
        "low": draw(st.lists(numbers, min_size=channels, max_size=channels)),
        "span": draw(st.lists(spans, min_size=channels, max_size=channels)),
        "rounding": draw(st.sampled_from(list(ROUNDINGS))),
        "order": draw(st.sampled_from(list(ORDERS))),
        "clamp": draw(st.sampled_from(list(CLAMPS))),
        "clamps_first": draw(st.booleans()),
        "shifts": draw(st.booleans()),
        "inner": draw(styles),
        "outer": draw(styles),
    }


def check(options, exact):
    model = Drawn(**options)
    low, span = model.low.detach(), model.span.detach()
    x = threshold_probes(model, low - span, low + 2 * span, 12 * model.n)
    proto = export(
        model, torch.randn(2, len(low)), strict=True, exact=exact, dynamic_shapes=({0: "n"},)
    ).model
    assert all_operators(proto)["QuantizeLinear"] == 1
    (actual,), expected = run_stock(proto, x), eager(model, x)
    if exact:
        np.testing.assert_array_equal(actual, expected)
    else:
        assert (np.abs(actual - expected) < (span / model.n / 4).numpy()).all()


@settings(max_examples=40)
@given(quantizers(), st.booleans())
def test_codes_are_pytorchs_and_with_exact_so_are_the_bits(options, exact):
    check(options, exact)
