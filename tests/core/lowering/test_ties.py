"""Scales in a simple ratio put many values halfway between two levels."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers import Lambda, eager, export, optimized_operators, rounded, run_stock

STEPS = {
    "sum": (lambda a, b: a + b, 2, "QLinearAdd"),
    "sum and ReLU": (lambda a, b: (a + b).relu(), 2, "QLinearAdd"),
    "product": (lambda a, b: a * b, 1, "QLinearMul"),
    "pool": (lambda a, b: F.avg_pool2d(a, 2), 1, "QLinearAveragePool"),
}


def torchs(x, scale, zero):
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, 0, 255)


def ours(x, scale, zero):
    return rounded(x, scale, -zero, 255 - zero)


def model_of(step, snap, scale, zero, ratio):
    return Lambda(
        lambda _, a, b: snap(step(snap(a, scale, 99), snap(b, scale, 99)), ratio * scale, zero)
    )


def inputs(count):
    return 4 * torch.randn(2, count, 3, 16, 16)


@pytest.mark.parametrize(
    ("snap", "scale", "zero"), [(torchs, 0.25, 127), (ours, 0.25, 127), (ours, 0.1, 128)]
)
@pytest.mark.parametrize("name", STEPS)
def test_ties_round_as_in_pytorch(name, snap, scale, zero):
    step, ratio, _ = STEPS[name]
    model, new = model_of(step, snap, scale, zero, ratio), inputs(5)
    proto = export(model, *inputs(2)).model
    np.testing.assert_array_equal(run_stock(proto, *new)[0], eager(model, *new))


@pytest.mark.parametrize("name", ["sum", "product", "pool"])
def test_exact_ties_around_an_even_zero_point_stay_fused(name):
    step, ratio, kernel = STEPS[name]
    model, new = model_of(step, torchs, 0.25, 128, ratio), inputs(5)
    proto = export(model, *inputs(2)).model
    assert kernel in optimized_operators(proto)
    np.testing.assert_array_equal(run_stock(proto, *new)[0], eager(model, *new))
