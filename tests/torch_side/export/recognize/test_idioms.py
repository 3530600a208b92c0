"""Ways in which people write quantizers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import (
    Lambda,
    all_operators,
    eager,
    export,
    operators,
    run_stock,
    threshold_probes,
)
from qonnx_runtime import Session


def through(x, y):
    return x + (y - x).detach()


def paper_pact(x):
    y = 0.5 * (x.abs() - (x - 2.3).abs() + 2.3)
    return (y * (15 / 2.3)).round() / (15 / 2.3)


def lsq(x):
    scale = through(torch.tensor(0.11) * 0.02, torch.tensor(0.11))
    steps = (x / scale).clamp(-8, 7)
    return (steps.round() - steps).detach().add(steps) * scale


def in_place(x):
    y = x.clone()
    y.div_(0.13).add_(3).clamp_(0, 31).round_().sub_(3).mul_(0.13)
    return y


def assigned_data(x):
    y = x * 1
    y.data = (y.data * 7).round().clamp(-7, 7) / 7
    return y


def masked_sign(x):
    y = x.sign()
    y[y == 0] = 1
    return y * 0.7


def ternary(x):
    y = torch.zeros_like(x)
    y[x > 0.4] = 1.3
    y[x < -0.4] = -1.3
    return y


def bi_real(x):
    ramp = torch.where(x < 0, x * x + 2 * x, 2 * x - x * x).clamp(-1, 1)
    return x.sign().detach() - ramp.detach() + ramp


def narrow_feature(x):
    """A single float takes another level."""
    return torch.where(x == 0.123, 9, (x * 4).round().clamp(0, 15)) / 4


# With the number of levels.
IDIOMS = {
    paper_pact: 16,
    lsq: 16,
    in_place: 32,
    assigned_data: 15,
    masked_sign: 2,
    ternary: 3,
    bi_real: 3,
    narrow_feature: 16,
}
NAMED = {function.__name__: (function, levels) for function, levels in IDIOMS.items()} | {
    "sign": (lambda x: through(x, x.sign()), 3),
    "binary": (lambda x: torch.where(x >= 0, 1.0, -1.0), 2),
    "step": (lambda x: (x > 0.3).float() * 2 - 1, 2),
    "sign_twice": (lambda x: (x.sign() + 0.5).sign(), 2),
    "dorefa": (lambda x: 2 * ((x.clamp(-1, 1) / 2 + 0.5) * 7).round() / 7 - 1, 8),
    "mid_rise": (lambda x: ((x / 0.3).floor().clamp(-4, 3) + 0.5) * 0.3, 8),
    "floor_divide": (lambda x: x.clamp(0, 3) // 0.1 * 0.1, 30),
    "decimals": (lambda x: x.clamp(-1, 1).round(decimals=1), 21),
    "int8": (lambda x: (x / 0.02).round().clamp(-128, 127).to(torch.int8).float() * 0.02, 256),
    "int32": (lambda x: ((x / 0.1).round().int().add(5).clamp(0, 63) - 5) * 0.1, 64),
    "double": (lambda x: ((x.double() / 0.1).round().clamp(-9, 9) * 0.1).float(), 19),
    "clamped_last": (lambda x: ((x / 0.25).round() * 0.25).clamp(-1, 2), 13),
    "relu6": (lambda x: (F.relu6(x) * 42.5).round() / 42.5, 256),
    "negative_scale": (lambda x: (x / -0.2).round().clamp(-3, 12) * -0.2, 16),
    "noisy_clamp": (lambda x: (through(x, x.clamp(0, 2.1)) / 0.3).floor() * 0.3, None),
    "noisy_bottom": (lambda x: ((x.abs() - (x - 2.3).abs() + 2.3) * 2).floor() / 4, 11),
    "fake_quantize": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.03, 7, 0, 127), 128),
}


@pytest.mark.parametrize("exact", [False, True], ids=["default", "exact"])
@pytest.mark.parametrize("name", NAMED)
def test_it_becomes_one_pair_with_pytorchs_codes(name, exact):
    function, levels = NAMED[name]
    model = Lambda(lambda m, x: function(x))
    result = export(model, torch.randn(2, 1), strict=True, exact=exact)
    assert all_operators(result.model)["QuantizeLinear"] == 1
    assert levels is None or f" {levels} levels" in result.summary
    x = threshold_probes(model, torch.tensor([-7.0]), torch.tensor([7.0]), 4000)
    x = torch.cat([x, torch.tensor([[0.0], [0.123]])])
    (actual,) = run_stock(result.model, x)
    np.testing.assert_allclose(actual, eager(model, x), rtol=0, atol=0 if exact else 1e-5)
    assert Session(result.model).run(x.numpy())[0].tobytes() == actual.tobytes()


@pytest.mark.parametrize(
    "prefix", [torch.tanh, torch.sigmoid, lambda x: F.max_pool1d(x.clamp(0, 1), 2)]
)
def test_bounds_may_come_from_what_is_before(prefix):
    model, x = Lambda(lambda m, x: (prefix(x) * 15).round() / 15), 3 * torch.randn(9, 2, 100)
    proto = export(model, x, strict=True).model
    assert all_operators(proto)["QuantizeLinear"] == 1
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=1e-6)


class FloorPact(nn.Module):
    def __init__(self, low, high, levels=16):
        super().__init__()
        self.low, self.high, self.levels = torch.tensor(low), torch.tensor(high), levels

    def forward(self, x):
        scale = (self.high - self.low) / (self.levels - 1)
        shifted = torch.minimum(torch.relu(x - self.low), self.high + scale / 4 - self.low)
        return self.low + scale * (shifted / scale).floor()


@pytest.mark.parametrize("high", [2.3, [[1.1], [2.3], [0.4]]], ids=["tensor", "channel"])
def test_a_pact_becomes_our_function_under_its_modules_name(high):
    model = nn.Sequential()
    model.add_module("first", FloorPact(-0.41, high))
    model.add_module("second", FloorPact(-0.41, high))
    x = torch.randn(50, 3, 20)
    proto = export(model, x).model
    assert [(node.name, node.op_type) for node in proto.graph.node] == [
        ("first", "PACT"),
        ("second", "PACT"),
    ]
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=1e-6)
    assert {"first", "second"} <= Session(proto).kernels.keys()


def test_a_second_floor_sees_the_last_bits_of_a_division():
    def forward(m, x):
        return (F.max_pool1d((x.clamp(0, 1) * 63).round() / 63, 2) * 63).floor().clamp(0, 63)

    model, x = Lambda(forward), torch.rand(9, 2, 400)
    np.testing.assert_array_equal(run_stock(export(model, x).model, x)[0], eager(model, x))


GATES = {
    "relu6": (lambda x: F.relu6(x + 3) / 6, "HardSigmoid"),
    "sixth": (lambda x: F.hardtanh(x + 3, 0, 6, inplace=True).mul_(1 / 6), "HardSigmoid"),
    "slope": (lambda x: (x / 6 + 0.5).clamp(0, 1), "HardSigmoid"),
    "two_relus": (lambda x: ((x + 3).relu() - (x - 3).relu()) / 6, "HardSigmoid"),
    "swish": (lambda x: x * F.relu6(x + 3) / 6, "HardSwish"),
    "gate_first": (lambda x: F.hardsigmoid(x) * x, "HardSwish"),
    "cases": (
        lambda x: torch.where(x < -3, 0, torch.where(x > 3, x, x * (x + 3) / 6)),
        "HardSwish",
    ),
    "keras": (lambda x: (0.2 * x + 0.5).clamp(0, 1), None),
    "nearly": (lambda x: F.relu6(x + 3) * 0.16667, None),
    "notch": (lambda x: torch.where((x - 1).abs() < 1e-4, 0, (x + 3).clamp(0, 6)) / 6, None),
    "far_clip": (lambda x: x.clamp(max=1e6) * (x + 3).clamp(0, 6) / 6, None),
}


@pytest.mark.parametrize("name", GATES)
def test_hand_made_hard_activations_become_ours(name):
    function, expected = GATES[name]
    model, x = nn.Sequential(Lambda(lambda m, x: function(x))), 4 * torch.randn(2, 500)
    proto = export(model, x, strict=True).model
    if expected:
        assert [(node.name, node.op_type) for node in proto.graph.node] == [("0", expected)]
    else:
        assert not proto.functions
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=2e-6)


def test_exact_keeps_a_hard_sigmoid_with_other_last_bits():
    model, x = Lambda(lambda m, x: F.relu6(x + 3) * (1 / 6)), torch.randn(2, 500)
    np.testing.assert_array_equal(
        run_stock(export(model, x, exact=True).model, x)[0], eager(model, x)
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (x > 0).float(),
        lambda x: x.sign() * x.abs().sqrt(),
        lambda x: torch.where(x > 1, x, 0.1 * x),
    ],
)
def test_masks_are_no_quantizers(function):
    result = export(Lambda(lambda m, x: function(x)), torch.randn(2, 5), strict=True)
    assert not operators(result.model)["QuantizeLinear"]
    assert "quantizer " not in result.summary
