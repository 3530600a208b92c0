import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import (
    Lambda,
    assert_mostly_same_codes,
    calibrated,
    export,
    integer_weights,
    relative_error,
)
from qonnx_core.scheme.saturation import INT16_MAX, largest_pairs
from qonnx_torch import Rule, calibrate, in_float, load_quantized, quantize

THREE_BITS = {"*": Rule(weight_bits=3)}


def smooth_images(count):
    """Neighbours are alike, as in real data. On white noise no rounding beats the nearest."""
    return F.interpolate(torch.randn(count, 4, 3, 3), 10, mode="bilinear")


def conv(**options):
    return nn.Conv2d(4, 4, 3, padding=1, **options)


def with_state(m, x):
    m.kept = m.a(x).relu()
    out = torch.zeros(len(x), 4, 10, 10)
    out[:, :2] = m.b(m.kept)[:, :2]
    out += m.kept
    return m.c(out)


MODELS = {
    "chain": lambda m, x: m.c(m.b(m.a(x).relu()).relu()),
    "state and writes": with_state,
    "called twice": lambda m, x: m.c(m.a(m.a(x).relu())),
    "rows chosen by value": lambda m, x: m.c(m.b((y := m.a(x))[y.mean((1, 2, 3)) > -9])),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_lowers_the_error_on_unseen_data(name):
    model, x = Lambda(MODELS[name], a=conv(), b=conv(groups=2), c=conv()), smooth_images(32)
    batches = smooth_images(64).split([8, 24, 32])
    with torch.no_grad():
        ours, nearest = (
            relative_error(quantize(model, batches, rules=THREE_BITS, rounding=r)(x), model(x))
            for r in ("auto", "nearest")
        )
    assert ours < 0.8 * nearest


def test_it_does_no_harm_with_fewer_rows_than_columns():
    model, x = nn.Linear(256, 64), torch.randn(500, 256)
    options = {"rules": THREE_BITS, "bias_correction": False, "ranges": "min_max"}
    ours, nearest = (
        relative_error(calibrated(model, 2 * x[:16], rounding=r, **options)(x), model(x))
        for r in ("gptq", "nearest")
    )
    assert ours < 1.05 * nearest


def low_rank(count, width=32):
    return torch.randn(count, 4) @ torch.linspace(0, 60, 4 * width).sin().view(4, width) ** 3


def test_at_8_bits_no_pair_saturates_even_after_training():
    model, x = nn.Linear(32, 16), low_rank(200) + 0.1 * torch.randn(200, 32)
    qmodel = calibrated(model, x, rounding="gptq", rules={"*": Rule(input_range=(-51, 51 * 1.5))})
    qmodel.weight.data[:8, :3] = 1
    (codes,) = integer_weights(export(qmodel, x).model)
    assert codes.dtype == np.int8
    assert 255 * largest_pairs(codes if len(codes) == 16 else codes.T).max() <= INT16_MAX
    assert qmodel.qonnx_linear_offset.any()


def test_the_float_weights_stay_and_checkpoints_go_both_ways():
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()), smooth_images(16)
    fitted, nearest = (
        calibrated(model, x, rules=THREE_BITS, rounding=r) for r in ("auto", "nearest")
    )
    with in_float(fitted):
        assert torch.equal(fitted(x), model(x))
    assert_mostly_same_codes(export(fitted, x).model, fitted, x)
    assert torch.equal(load_quantized(model, fitted.state_dict())(x), fitted(x))
    for source, other in ((fitted, nearest), (nearest, fitted)):
        (other := copy.deepcopy(other)).load_state_dict(source.state_dict())
        assert torch.equal(other(x), source(x))


def test_calibrating_after_training_keeps_the_trained_codes():
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()), smooth_images(16)
    qmodel = calibrated(model, x, rules=THREE_BITS).train()
    qmodel(x).square().mean().backward()
    torch.optim.SGD(qmodel.parameters(), 0.1).step()
    before = copy.deepcopy(qmodel)
    calibrate(qmodel, [2 * x], verbose=False)
    assert torch.equal(qmodel[2].qonnx_conv2d_offset, before[2].qonnx_conv2d_offset)
    assert qmodel[1].qonnx_relu_range[1] > 1.5 * before[1].qonnx_relu_range[1]


@pytest.mark.parametrize("count", [1, 4])
def test_a_close_fit_to_few_rows_does_not_flatter_the_summary(count, capsys):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    x, unseen = torch.randn(2, 64, 64)
    qmodel = quantize(model, x.chunk(count), rules={"0": Rule(input_range=(-36, 40.5))})
    printed = float(capsys.readouterr().out.split("output ")[1].split()[0])
    actual = -20 * np.log10(relative_error(qmodel(unseen), model(unseen)))
    assert 15 < actual < 35
    assert printed < actual + 1
