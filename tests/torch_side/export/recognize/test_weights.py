"""A weight's grid is recovered from its values, and float weights are left alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from helpers import Lambda, assert_same_floats, eager, export, integer_weights, run_stock
from qonnx_torch._export.recognize.weights.uniform import recover_grid


@settings(max_examples=60)
@given(
    bits=st.integers(1, 16),
    shape=st.sampled_from([(16, 27), (24, 9), (3, 5000), (40, 64)]),
    axis=st.sampled_from([None, 0, 1]),
    origin=st.sampled_from(["symmetric", "zero_point", "odd", "anywhere"]),
    seed=st.integers(0, 99),
)
def test_any_uniform_grid_is_recovered_without_loss(bits, shape, axis, origin, seed):
    random = np.random.default_rng(seed)
    each = (1, 1) if axis is None else (shape[0], 1)
    scale, top = random.uniform(0.01, 2, each).astype(np.float32), 2**bits - 1
    zero = {
        "symmetric": (top + 1) // 2,
        "zero_point": random.integers(0, top + 1, each),
        "odd": top / 2,
        "anywhere": random.uniform(0, top, each),
    }[origin]
    weight = random.integers(0, top + 1, shape).astype(np.float32) * scale - np.float32(
        zero * scale
    )
    weight = weight.T.copy() if axis == 1 else weight
    grid, codes = recover_grid(weight, [0, 1], was_rounded=False)
    assert codes.dtype == (np.uint8 if bits <= 8 else np.uint16)
    assert np.abs(grid.levels(codes) - weight).max() <= 2.0**-20 * np.abs(weight).max()


def clustered(weight):
    centres = torch.randn(16)
    return centres[(weight[..., None] - centres).abs().argmin(-1)]


FLOATS = {
    "plain": lambda w: w,
    "uniform": lambda w: torch.rand_like(w) - 0.5,
    "half": lambda w: (0.02 * w).half().float(),
    "bfloat16": lambda w: w.bfloat16().float(),
    "narrow_bfloat16": lambda w: (1 + 0.1 * w).bfloat16().float(),
    "pruned": lambda w: w * (torch.rand_like(w) < 0.05),
    "constant": lambda w: torch.full_like(w, 0.3),
    "zero": torch.zeros_like,
    "clustered": clustered,
    "nearly": lambda w: (w * 8).round() / 8 + 1e-4 * torch.randn_like(w),
}


@pytest.mark.parametrize("name", FLOATS)
def test_float_weights_are_not_mistaken(name):
    for shape in [(1, 1), (1, 2), (2, 2), (512, 1), (64, 2), (64, 3), (32, 9), (64, 576)]:
        weight = FLOATS[name](torch.randn(shape)).numpy()
        assert recover_grid(weight, [0, 1], was_rounded=False) is None, shape


def rounded(layer, axis=0):
    weight = layer.weight.data
    scale = weight.abs().amax([a for a in range(weight.ndim) if a != axis], keepdim=True) / 7
    layer.weight.data = (weight / scale).round() * scale
    return layer


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: rounded(nn.Linear(200, 50)), torch.randn(2, 3, 200)),
        (lambda: rounded(nn.Conv2d(8, 8, 3, groups=8)), torch.randn(2, 8, 5, 5)),
        (lambda: rounded(nn.ConvTranspose1d(8, 6, 3), axis=1), torch.randn(2, 8, 5)),
        (lambda: rounded(nn.Embedding(30, 16)), torch.randint(30, (2, 5))),
        (
            lambda: Lambda(lambda m, x: x @ m.part.weight.T, part=rounded(nn.Linear(20, 9))),
            torch.randn(2, 20),
        ),
        (
            lambda: Lambda(
                lambda m, x: F.linear(x, m.codes.float() * 0.013),
                codes=torch.randint(-99, 99, (9, 20), dtype=torch.int8),
            ),
            torch.randn(2, 20),
        ),
    ],
    ids=["linear", "depthwise", "transposed", "embedding", "matmul", "int8_buffer"],
)
def test_weights_that_were_rounded_once(make, x):
    model = make()
    result = export(model, x, strict=True, pack_weights=False)
    assert [weight.dtype for weight in integer_weights(result.model)] == [np.int8]
    assert "int8 weight" in result.summary
    assert_same_floats(result.model, model, x)


def test_a_tiny_weight_counts_if_the_model_rounds_it():
    def forward(m, x):
        return F.linear(x, (m.weight * 31).round() / 31)

    model = Lambda(forward, weight=torch.randn(1, 3))
    assert len(integer_weights(export(model, torch.randn(2, 3)).model)) == 1


@pytest.mark.parametrize(
    "snap",
    [
        lambda w: ((w.tanh() + 1) * 7.5).round() / 7.5 - 1,
        lambda w: w + ((w * 9).round().clamp(-7, 7) / 9 - w),
    ],
    ids=["dorefa", "straight_through"],
)
def test_exact_keeps_every_bit_of_a_weight(snap):
    model, x = (
        Lambda(lambda m, x: F.linear(x, snap(m.weight)), weight=torch.randn(30, 20)),
        torch.eye(20),
    )
    proto = export(model, x, exact=True).model
    assert len(integer_weights(proto)) == 1
    np.testing.assert_array_equal(run_stock(proto, x)[0], eager(model, x))


def test_a_codebook_weight_is_reported():
    model = nn.Sequential(nn.Linear(40, 40))
    model[0].weight.data = clustered(model[0].weight.data * 9)
    result = export(model, torch.randn(2, 40))
    assert "in float   0.weight: its values are not evenly spaced" in result.summary
    assert not integer_weights(result.model)
