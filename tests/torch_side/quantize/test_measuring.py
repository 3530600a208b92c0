"""`quantize` measures what it did, meets a budget, and says when it cannot."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import (
    Lambda,
    SmallResNet,
    assert_mostly_same_codes,
    calibrated,
    export,
    images,
    relative_error,
)
from qonnx_runtime import QonnxError
from qonnx_torch import Rule, calibrate, quantize

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def decibels(actual, expected):
    return -20 * torch.tensor(relative_error(actual, expected)).log10().item()


def test_the_summary_has_the_sqnr_of_each_output(capsys):
    model = Lambda(lambda m, x: {"a": m.a(x), "b": [m.b(x)]}, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    x = torch.randn(64, 8)
    ours, exact = quantize(model, [x], rules={"b": Rule(weight_bits=4)})(x), model(x)
    printed = dict(re.findall(r"(\S+) ([\d.]+) dB", capsys.readouterr().out))
    for name, actual, expected in ("a", ours["a"], exact["a"]), ("b[0]", *ours["b"], *exact["b"]):
        powers = expected.square().sum(1)
        powers = powers.clamp(min=powers.quantile(0.25, interpolation="lower"))
        share = ((actual - expected).square().sum(1) / powers).mean()
        assert float(printed[name]) == pytest.approx(-10 * share.log10().item(), abs=0.06)


def barometer():
    """Its signal is a thousandth of its input."""
    norm = nn.BatchNorm1d(8, momentum=1.0)
    model = nn.Sequential(nn.Conv1d(2, 8, 3), norm, nn.ReLU(), nn.Conv1d(8, 8, 1))
    model(x := 1013 + torch.randn(64, 2, 16))
    return model.eval(), x


def test_a_ruined_model_is_mended_by_rules_that_can_be_reused(capsys):
    model, x = barometer()
    qmodel = quantize(model, [x])
    assert decibels(qmodel(x), model(x)) > 20
    rules = eval(re.search("(?s)rules=({.*?})", capsys.readouterr().out)[1])
    assert list(rules) == ["0"]
    assert torch.equal(calibrated(model, x, rules=rules)(x), qmodel(x))


def test_a_model_that_is_nearly_ruined_gets_mixed_precision_too():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[0].weight.data -= model[0].weight.data.mean(1, keepdim=True)
    x = 120 + torch.randn(256, 8)
    assert 15 < decibels(calibrated(model, x, min_sqnr=0)(x), model(x)) < 20
    assert decibels(calibrated(model, x)(x), model(x)) > 25


@pytest.mark.parametrize("returns", [True, False])
def test_a_ruined_model_that_a_rule_holds_gets_a_warning(returns):
    model, x = barometer()
    options = {"rules": {"*": "static"}, "forward": lambda m, x: [m(x), None][not returns]}
    with pytest.warns(UserWarning, match=r"ruined.*worst layers are '0'.*min_sqnr"):
        qmodel = quantize(model, [x], verbose=False, **options)
    with pytest.warns(UserWarning, match="ruined"):
        calibrate(qmodel, [x], verbose=False)


def test_a_budget_of_zero_asks_for_nothing():
    model, x = barometer()
    assert relative_error(calibrated(model, x, min_sqnr=0)(x), model(x)) > 0.2
    classes = Lambda(lambda m, x: m.a(x).argmax(1), a=model)
    calibrated(classes, x, min_sqnr=0)
    text = Lambda(lambda m, x: str(m.a(x).shape), a=model)
    with pytest.raises(QonnxError, match="needs outputs to compare"):
        calibrated(text, x, min_sqnr=20)


def test_a_model_that_draws_noise_is_not_called_ruined():
    model = Lambda(lambda m, x: m.a(x) + torch.randn_like(x), a=nn.Linear(8, 8))
    x, before = torch.randn(32, 8), torch.get_rng_state()
    calibrated(Lambda(lambda m, x: m.a(x), a=model.a), x)
    assert torch.equal(torch.get_rng_state(), before)
    calibrated(model, x)


def with_one_delicate_layer():
    model = nn.Sequential(*(part for _ in range(5) for part in (nn.Linear(24, 24), nn.Tanh())))
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight)
    return model, 0.3 * torch.randn(256, 24), {"4": Rule(activation_bits=3)}


def test_a_budget_raises_only_the_layer_that_needs_it(capsys):
    model, x, rules = with_one_delicate_layer()
    assert decibels(calibrated(model, x, rules=rules)(x), model(x)) < 25
    qmodel = quantize(model, [x], rules=rules, min_sqnr=27)
    assert decibels(qmodel(x), model(x)) >= 27
    assert "rules={'4': Rule(activation_bits=8)}" in capsys.readouterr().out


def test_a_budget_on_a_metric():
    model, x, rules = with_one_delicate_layer()
    expected = model(x)

    def metric(candidate):
        return 1 - relative_error(candidate(x), expected)

    assert metric(calibrated(model, x, rules=rules)) < 0.96
    assert 0.96 <= metric(calibrated(model, x, rules=rules, metric=metric, max_drop=0.04)) < 1


def test_a_budget_that_cannot_be_met():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.warns(UserWarning, match=r"misses min_sqnr=120: its worst output has \d"):
        calibrated(model, torch.randn(32, 8), min_sqnr=120)


@pytest.mark.parametrize(
    "options",
    [{"min_sqnr": "high"}, {"max_drop": 0.1}, {"metric": len}, {"rounding": "up"}],
    ids=lambda options: next(iter(options)),
)
def test_bad_options(options):
    with pytest.raises(QonnxError, match=next(iter(options))):
        calibrated(nn.Linear(2, 2), torch.randn(2, 2), **options)


def test_ranges_that_give_nan_lose():
    model = Lambda(lambda m, x: (m.a(x) - 0.98 * x + 0.1).log(), a=nn.Linear(1, 1, bias=False))
    nn.init.ones_(model.a.weight)
    x = torch.empty(200_000, 1).exponential_()
    assert calibrated(model, x)(x).isfinite().all()


def test_nan_in_padding_that_reaches_no_output():
    model = Lambda(lambda m, x: m.a(x / x.norm(dim=-1, keepdim=True))[:, 0], a=nn.Linear(8, 8))
    x = torch.randn(16, 3, 8)
    x[:5, 2] = 0
    qmodel = calibrated(model, x)
    assert relative_error(qmodel(x), model(x)) < 0.02
    assert_mostly_same_codes(export(qmodel, x).model, qmodel, x)


@pytest.mark.parametrize("way", ["returned", "kept"])
@pytest.mark.parametrize("pooled", [False, True])
def test_a_tensor_that_is_handed_out_keeps_its_negative_values(way, pooled):
    def forward(self, x):
        smaller = F.max_pool2d(features := self.a(x), 2)
        result, shown = self.b(smaller.relu()), smaller if pooled else features
        self.kept = shown if way == "kept" else None
        return result, shown if way == "returned" else None

    def shown(model):
        returned = model(x)[1]
        return model.kept if returned is None else returned

    model, x = Lambda(forward, a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 2, 1)), images()
    assert relative_error(shown(calibrated(model, x)), shown(model)) < 0.03


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gate, self.spare = nn.Conv1d(4, 4, 1), nn.Sigmoid(), nn.Linear(2, 2)
        self.rnn, self.norm, self.head = nn.GRU(4, 4), nn.LayerNorm(4), nn.Conv1d(4, 4, 1)

    def forward(self, x):
        return self.norm(self.rnn(self.head(self.gate(self.conv(x))))[0])


@pytest.mark.parametrize(
    ("key", "rule", "reason"),
    [
        (nn.GRU, "dynamic", "only their weights"),
        ("spare", Rule(weight_bits=4), "none that ran"),
        ("norm", Rule(activation_bits=16), "layers with a weight"),
        ("gate", "float", "layer that reads"),
        ("conv", Rule(group_size=2), "Linear and Embedding"),
        ("conv", Rule(mode="weight_only", activation_bits=6), "activation_bits"),
        ("conv", Rule(mode="dynamic", input_range=(0, 1)), "input_range"),
    ],
)
def test_a_rule_without_effect(key, rule, reason):
    with pytest.warns(UserWarning, match=f"rule for .*{reason}"):
        calibrated(Tagger(), torch.randn(8, 4, 4), rules={key: rule})


def test_rules_that_hold_give_no_warning():
    with warnings.catch_warnings(action="error"):
        calibrated(Tagger(), torch.randn(8, 4, 4), rules={"*": "precise", "norm": "float"})
        calibrated(
            SmallResNet(), images(), rules={"block": Rule(weight_bits=6), "block.*": "float"}
        )


def deep(delicate):
    """Twelve layers. The input of one has a large mean, which that layer ignores."""
    layers = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(12))
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    layers[5].weight.data -= layers[5].weight.data.mean(1, keepdim=True)

    def forward(model, x):
        for index, layer in enumerate(model.layers):
            x = layer(F.layer_norm(x, (16,)) + delicate * (index == 5))
        return x

    return Lambda(forward, layers=layers), torch.randn(512, 16)


def test_a_large_model_that_is_not_at_risk_has_its_one_noisy_layer_raised(capsys):
    model, x = deep(52)
    plain = decibels(calibrated(model, x, min_sqnr=0)(x), model(x))
    assert 20 < plain < 25
    assert decibels(quantize(model, [x])(x), model(x)) > plain + 1
    assert list(eval(re.search("(?s)rules=({.*?})", capsys.readouterr().out)[1])) == ["layers.5"]


def test_probabilities_are_judged_by_their_logarithms():
    """The model is sure of every calibration input, so its outputs alone show no error."""
    inner, x = barometer()
    inner[3].bias.data[0] = 14
    model = Lambda(lambda m, x: m.inner(x).softmax(1), inner=inner)
    inner[3].weight.data *= 2.5
    plain = calibrated(model, x, min_sqnr=0)
    assert decibels(plain(x), model(x)) > 30
    errors = [relative_error(q(x).log(), model(x).log()) for q in (calibrated(model, x), plain)]
    assert errors[0] < errors[1] / 3
