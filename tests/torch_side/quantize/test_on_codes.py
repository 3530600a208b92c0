"""What lies between the convolutions of real networks stays on codes in stock onnxruntime."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from float_files import FloatGraph
from helpers import (
    Lambda,
    assert_mostly_same_codes,
    calibrated,
    export,
    images,
    optimized_operators,
    relative_error,
    run_stock,
)
from qdq import noise
from qonnx_core.targets.saturation import saturation_warnings
from qonnx_runtime import Rule, Session, quantize_onnx

FLOAT_KERNELS = {"Conv", "AveragePool", "GlobalAveragePool", "ReduceMean", "Relu"}


def kernels_for(model, x):
    qmodel = calibrated(model, x, rounding="nearest")
    assert relative_error(qmodel(x), model(x)) < 0.03
    proto = export(qmodel, x).model
    assert relative_error(torch.from_numpy(run_stock(proto, x)[0]), qmodel(x)) < 0.01
    return optimized_operators(proto)


def test_the_pools_of_a_densenet():
    model = torchvision.models.DenseNet(8, (1, 1), 16, 1, num_classes=8)
    kernels = kernels_for(model, torch.randn(2, 3, 32, 32))
    assert kernels["QLinearAveragePool"] == kernels["QLinearGlobalAveragePool"] == 1
    assert not kernels.keys() & FLOAT_KERNELS


def test_a_shortcut_that_pads_its_channels_and_a_mean():
    def forward(m, x):
        x = m.stem(x).relu()
        shortcut = F.pad(x[..., ::2, ::2], (0, 0, 0, 0, 4, 4))
        return m.head((m.conv(x) + shortcut).relu().mean((2, 3)))

    layers = {"stem": nn.Conv2d(3, 8, 1), "conv": nn.Conv2d(8, 16, 3, 2, 1)}
    kernels = kernels_for(Lambda(forward, head=nn.Linear(16, 8), **layers), torch.randn(2, 3, 8, 8))
    assert kernels["QLinearAdd"] == kernels["QLinearGlobalAveragePool"] == 1
    assert not kernels.keys() & FLOAT_KERNELS


@pytest.mark.parametrize(
    "pad", [nn.ZeroPad2d((0, 1, 0, 1)), nn.ConstantPad2d(1, 9.0), nn.ReflectionPad2d(1)], ids=str
)
def test_a_layer_after_any_padding_is_in_integers_and_safe(pad):
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), pad, nn.Conv2d(16, 4, 3))
    qmodel = calibrated(model, x := torch.randn(16, 3, 6, 6))
    assert relative_error(qmodel(x), model(x)) < 0.05
    proto = export(qmodel, x).model
    assert optimized_operators(proto)["QLinearConv"] == 2
    assert not saturation_warnings(ir.from_proto(proto).graph)
    assert_mostly_same_codes(proto, qmodel, x)


def test_the_same_from_a_float_file(monkeypatch):
    monkeypatch.setattr("qonnx_runtime._gains._TIMING_SECONDS", 0.01)
    g = FloatGraph()
    x = g.op("Relu", g.op("Conv", g.input("n", 3, 8, 8), g.weight(8, 3, 1, 1)))
    shortcut = g.op("Pad", x, np.int64([0, 4, 0, 0, 0, 4, 0, 0]))
    x = g.op("Add", g.op("Conv", x, g.weight(16, 8, 1, 1)), shortcut)
    x = g.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = g.op("Relu", g.op("BatchNormalization", x, *(g.numbers(16) for _ in range(4))))
    model = g.at_opset(13, g.op("Conv", g.op("GlobalAveragePool", x), g.weight(8, 16, 1, 1)))
    proto = quantize_onnx(model, [x := noise(8, 3, 8, 8)], verbose=False).model
    kernels = optimized_operators(proto)
    assert kernels["QLinearAdd"] == kernels["QLinearAveragePool"] == 1
    assert not kernels.keys() & FLOAT_KERNELS
    actual, expected = (torch.from_numpy(run_stock(each, x)[0]) for each in (proto, model))
    assert relative_error(actual, expected) < 0.03


def run_on_words(qmodel, x):
    """The file's result, `Session`'s kernels for the same bits, and the summary."""
    result = export(qmodel, x)
    result.parity.assert_ok()
    operators, (y,) = optimized_operators(result.model), run_stock(result.model, x)
    assert operators["ConvInteger"] + operators["MatMulInteger"] >= 2
    assert not operators.keys() & {"Conv", "FusedConv", "MatMul", "Gemm"}
    np.testing.assert_array_equal((session := Session(result.model)).run(x.numpy())[0], y)
    return y, list(session.kernels.values()), result.summary


@pytest.mark.parametrize("bits", [9, 12, 16])
@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d, nn.Linear])
def test_wider_inputs_run_as_two_bytes(bits, layer):
    first = nn.Linear(12, 8) if layer is nn.Linear else layer(3, 8, 3, 2, padding=1)
    model, x = nn.Sequential(first, nn.GELU()), images() - 0.3
    qmodel = calibrated(model, x, rules={"0": Rule(activation_bits=bits)})
    y, kernels, summary = run_on_words(qmodel, x)
    np.testing.assert_allclose(y, qmodel(x).detach(), atol=1e-5)
    assert "WordBytes" in kernels
    assert "1 of 1 run in integers" in summary


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Hardswish])
@pytest.mark.parametrize("bits", [12, 16])
def test_two_bytes_stay_in_one_block(activation, bits):
    layers = nn.Conv2d(8, 32, 1), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 8, 1)
    model = nn.Sequential(
        layers[0], nn.ReLU(), layers[1], activation(), layers[2], nn.Conv2d(8, 4, 1)
    )
    x = torch.randn(2, 8, 19, 17)
    qmodel = calibrated(model, x, rules={"4": Rule(mode="precise", activation_bits=bits)})
    assert run_on_words(qmodel, x)[1] == ["IntegerBlock", "IntegerConv"]


def test_sums_that_could_pass_int32_stay_in_float():
    model, x = nn.Sequential(nn.Linear(600, 4)), torch.rand(8, 600)
    nn.init.constant_(model[0].weight, 0.01)
    qmodel = calibrated(model, x, rules={"0": Rule(activation_bits=16)}, smoothing=False)
    (y,) = run_stock(export(qmodel, x).model, ones := torch.ones(1, 600))
    np.testing.assert_allclose(y, qmodel(ones).detach(), rtol=1e-5)


@pytest.mark.parametrize("rule", ["weight_only", "static", "precise"])
def test_float_steps_between_layers_keep_the_channels_last(rule):
    layers = nn.Conv2d(8, 32, 1), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 8, 1)
    model = nn.Sequential(layers[0], nn.Hardswish(), layers[1], nn.Hardswish(), layers[2])
    x = torch.randn(2, 8, 9, 7)
    proto = export(calibrated(model, x, rules={"0": "precise", "2": rule}), x).model
    session = Session(proto)
    np.testing.assert_array_equal(session.run(x.numpy())[0], run_stock(proto, x)[0])
    if rule == "weight_only" and "ReorderInput" in optimized_operators(proto):
        assert {"IntegerConvToFloatPixels", "FloatDepthwise"} <= {*session.kernels.values()}
