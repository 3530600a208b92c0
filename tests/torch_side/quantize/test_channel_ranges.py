"""A range for each channel around depthwise layers, in integers and on our kernels."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from helpers import Lambda, calibrated, export, optimized_operators, relative_error, run_stock
from qonnx_runtime import Session, quantize_onnx
from qonnx_runtime._backends.library import cpu_support
from qonnx_runtime.internal import measure_gains
from qonnx_torch import calibrate, quantize


@torch.no_grad()
def mobile_block(swish, gate):
    """Two channels are loud, until the BatchNorm brings them back into line."""

    def forward(m, x):
        y = m.second(m.norm(m.depthwise(m.first(m.expand(x)))))
        return m.project(y * m.gate(m.excite(m.squeeze(y.mean((2, 3), keepdim=True)).relu())))

    model = Lambda(
        forward,
        expand=nn.Conv2d(8, 24, 1),
        depthwise=nn.Conv2d(24, 24, 3, padding=1, groups=24, bias=False),
        norm=nn.BatchNorm2d(24, momentum=None),
        squeeze=nn.Conv2d(24, 8, 1),
        excite=nn.Conv2d(8, 24, 1),
        project=nn.Conv2d(24, 8, 1),
        first=swish(inplace=True),
        second=swish(inplace=True),
        gate=gate(),
    )
    model.expand.weight[:2] *= 60
    model.excite.bias[::2] -= 2
    model(x := torch.randn(64, 8, 10, 10))
    return model.eval(), x.split(8), torch.randn(8, 8, 10, 10)


KINDS = pytest.mark.parametrize(
    ("swish", "gate"), [(nn.Hardswish, nn.Hardsigmoid), (nn.SiLU, nn.Sigmoid)]
)


def assert_in_fused_blocks(proto, x):
    assert optimized_operators(proto)["QLinearConv"] == 5
    session = Session(proto)
    np.testing.assert_array_equal(session.run(x.numpy())[0], run_stock(proto, x)[0])
    if cpu_support().is_tuned:
        assert set(session.kernels.values()) <= {"IntegerBlock", "IntegerConv", "QuantizeCodes"}


@KINDS
@pytest.mark.every_case
def test_uneven_channels_keep_their_accuracy_in_fused_blocks(swish, gate):
    model, batches, x = mobile_block(swish, gate)
    ours, plain = (
        quantize(model, batches, smoothing=on, min_sqnr=0, verbose=False) for on in (True, False)
    )
    assert relative_error(ours(x), model(x)) < min(0.03, relative_error(plain(x), model(x)) / 4)
    assert_in_fused_blocks(export(ours, x).model, x)


@KINDS
def test_the_same_from_the_float_file(swish, gate):
    model, batches, x = mobile_block(swish, gate)
    plain = torch.onnx.export(model, (x,), verbose=False).model_proto
    result = quantize_onnx(plain, [each.numpy() for each in batches], verbose=False)
    assert not result.rules
    assert relative_error(torch.from_numpy(run_stock(result.model, x)[0]), model(x)) < 0.03
    assert_in_fused_blocks(result.model, x)


def test_it_trains_and_calibrates_again_alike():
    model, batches, x = mobile_block(nn.Hardswish, nn.Hardsigmoid)
    qmodel = quantize(model, batches, verbose=False)
    before = qmodel(x)
    calibrate(qmodel, batches, verbose=False)
    assert torch.equal(qmodel(x), before)
    for each in (model, qmodel):
        each(x).square().mean().backward()
    assert relative_error(qmodel.expand.weight.grad, model.expand.weight.grad) < 0.2


def test_a_residual_stream_with_an_outlier_channel_stays_in_float():
    def forward(m, x):
        for depthwise, linear in zip(m.depthwise, m.linear, strict=True):
            y = nn.functional.layer_norm(depthwise(x).permute(0, 2, 3, 1), (16,))
            x = x + linear(y).permute(0, 3, 1, 2)
        return x[:, 1:]

    layers = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1, groups=16) for _ in range(3))
    model = Lambda(
        forward, depthwise=layers, linear=nn.ModuleList(nn.Linear(16, 16) for _ in layers)
    )
    model.linear[0].weight.data[0] *= 500
    for layer in layers[1:]:
        layer.weight.data[0] /= 500
    qmodel = calibrated(model, x := torch.randn(16, 16, 8, 8), min_sqnr=0)
    assert relative_error(qmodel(x), model(x)) < 0.03
    assert optimized_operators(export(qmodel, x).model)["QLinearConv"] == 3


class Round(nn.Module):
    def __init__(self, channels, low=0):
        super().__init__()
        self.step, self.low = nn.Parameter((0.5 + torch.rand(channels, 1, 1)) / 100), low

    def forward(self, x):
        return (x / self.step).clamp(self.low, self.low + 255).round() * self.step


@pytest.mark.parametrize(
    ("between", "low"), [(nn.ReLU, 0), (nn.Identity, -128), (nn.Hardswish, -40)]
)
@pytest.mark.parametrize("is_depthwise", [True, False])
def test_a_models_own_quantizer_with_a_scale_for_each_channel(between, low, is_depthwise):
    layers = nn.Conv2d(4, 16, 1), nn.Conv2d(16, 16, 3, groups=16 if is_depthwise else 1)
    for weight in (layer.weight.data for layer in layers):
        weight.copy_((weight / (step := weight.abs().max() / 63)).round() * step)
    model = nn.Sequential(Round(1), layers[0], between(), Round(16, low), layers[1], Round(1, -99))
    proto = export(model, x := torch.rand(2, 4, 9, 9)).model
    assert ("Conv" in optimized_operators(proto)) != is_depthwise
    steps = (torch.from_numpy(run_stock(proto, x)[0]) - model(x)) / model[-1].step
    assert steps.abs().max() < 1.01


def test_export_times_the_file_against_a_float_graph_with_nothing_added(monkeypatch):
    def keep(original, *others):
        twins.append(ir.to_proto(original))
        return measure_gains(original, *others)

    (model, batches, x), twins = mobile_block(nn.Hardswish, nn.Hardsigmoid), []
    monkeypatch.setattr("qonnx_torch._export.pipeline.measure_gains", keep)
    export(quantize(model, batches, verbose=False), x)
    assert [node.op_type for node in twins[0].graph.node].count("Mul") == 1
    assert relative_error(torch.from_numpy(run_stock(twins[0], x)[0]), model(x)) < 0.03
