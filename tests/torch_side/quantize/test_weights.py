"""Weights with no integer kernel, weights in groups, and the reuse of rounded weights."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import Lambda, calibrated, constants, eager, export, relative_error, run_stock
from qonnx_torch import Rule, load_quantized
from qonnx_torch._quantize.interception import handler


def share_of_float(proto, model):
    return sum(a.nbytes for a in constants(proto).values()) / sum(
        p.nbytes for p in model.parameters()
    )


def first(m, x):
    return m.a(x)[0]


LARGE = {
    "embedding": lambda: (nn.Embedding(300, 64), torch.randint(300, (2, 5))),
    "transposed": lambda: (nn.ConvTranspose2d(48, 48, 3, dilation=2), torch.randn(2, 48, 3, 3)),
    "lstm": lambda: (Lambda(first, a=nn.LSTM(48, 48, bidirectional=True)), torch.randn(3, 2, 48)),
    "gru": lambda: (Lambda(first, a=nn.GRU(64, 64, batch_first=True)), torch.randn(2, 3, 64)),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_weight_is_rounded_by_default(name):
    model, x = LARGE[name]()
    qmodel = calibrated(model, x)
    assert 0 < relative_error(qmodel(x), model(x)) < 0.02
    proto = export(qmodel, x, dynamic_shapes={}).model
    assert share_of_float(proto, model) < 0.33
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(qmodel, x), atol=1e-4)


def test_a_tied_head_is_stored_once_even_if_it_is_smoothed():
    embed, norm, head = nn.Embedding(600, 64), nn.LayerNorm(64), nn.Linear(64, 600, bias=False)
    head.weight, norm.weight.data[5] = embed.weight, 40
    embed.weight.data[:, 5] /= 40
    model, ids = nn.Sequential(embed, nn.Linear(64, 64), norm, head), torch.randint(600, (8, 6))
    qmodel = calibrated(model, ids)
    assert (qmodel[3].qonnx_linear_smoothing != 1).any()
    assert relative_error(qmodel(ids), model(ids)) < 0.04
    assert share_of_float(export(qmodel, ids).model, model) < 0.33
    untied = {key: value for key, value in qmodel.state_dict().items() if key != "3.weight"}
    assert torch.equal(load_quantized(model, untied)(ids), qmodel(ids))


@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
@pytest.mark.parametrize(("width", "transposed"), [(128, False), (100, True)])
def test_groups_confine_large_columns(width, transposed, rounding):
    weight, x = torch.randn(16, width), torch.randn(600, width)
    weight[:, :2] *= 15
    model = Lambda(lambda m, x: x @ m.weight, weight=nn.Parameter(weight.T.contiguous()))
    if not transposed:
        (model := nn.Linear(width, 16)).weight.data = weight
    grouped, whole = (
        calibrated(model, x, rules={"*": rule}, rounding=rounding)
        for rule in (Rule(weight_bits=4, group_size=32), Rule(weight_bits=4, mode="weight_only"))
    )
    assert relative_error(grouped(x), model(x)) < 0.7 * relative_error(whole(x), model(x))
    proto = export(grouped, x).model
    assert share_of_float(proto, model) < 0.33
    assert relative_error(torch.tensor(run_stock(proto, x)[0]), grouped(x)) < 1e-5


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_rounded_weights_are_reused_until_they_change(context, monkeypatch):
    x, calls, real = torch.randn(64, 16), [], handler.quantize_weight
    qmodel = calibrated(nn.Linear(16, 8), x, rules={"*": Rule(weight_bits=4)})
    monkeypatch.setattr(handler, "quantize_weight", lambda *a: calls.append(1) or real(*a))
    weight = qmodel.weight
    changes = (
        lambda: weight.data.mul_(-1),
        lambda: weight.data.copy_(weight.data.flip(1)),
        lambda: weight.detach()[0, 0].add_(0.2),
        lambda: qmodel.qonnx_linear_scale.data.mul_(2),
        lambda: qmodel.qonnx_linear_offset.zero_(),
    )
    for change in changes:
        with context():
            qmodel(x)
        change()
        calls.clear()
        with context():
            results = qmodel(x), qmodel(x)
        assert len(calls) == 1
        expected = qmodel(x)
        assert expected.requires_grad
        assert all(torch.equal(result, expected) for result in results)


def test_groups_in_a_product_with_a_bias_as_gpt2_has_it():
    parts = {"weight": nn.Parameter(torch.randn(64, 32)), "bias": nn.Parameter(torch.randn(32))}
    model, x = Lambda(lambda m, x: torch.addmm(m.bias, x, m.weight), **parts), torch.randn(8, 64)
    qmodel = calibrated(model, x, rules={"*": Rule(weight_bits=4, group_size=32)})
    np.testing.assert_allclose(
        run_stock(export(qmodel, x).model, x)[0], eager(qmodel, x), atol=1e-4
    )
