"""Each guard against onnxruntime's defaults, with the wrong numbers that it prevents."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao

from helpers import Lambda, eager, export, images, on_haswell, rounded, run_stock, without_the_check
from qonnx_core.lowering import integer_layers, integer_weight
from qonnx_core.lowering.fusion import Fusion
from qonnx_core.lowering.integer_weight import IntegerWeight
from qonnx_core.lowering.passes import lower_activations, simplify_pooling
from qonnx_core.lowering.weight_store import Form, WeightStore


def plain_q(patch):
    patch.setattr(lower_activations, "would_be_miscompiled", lambda node: False)


def weights_as_dq(patch):
    add = WeightStore.add
    patch.setattr(WeightStore, "add", lambda *args: add(*args[:4], Form.DEQUANTIZE, *args[5:]))


def no_room_for_bias(patch):
    patch.setattr(IntegerWeight, "make_room_for", lambda *_: None)


def any_bias_scale(patch):
    patch.setattr(integer_layers, "plan_fusion", lambda layer, w, *_: Fusion(w, layer.bias, 0.0))


def gain_into_codes(patch):
    def multiply(self, gain):
        self.values = np.rint(self.values * self.along_axis(gain, np.float64)).astype(np.int32)

    patch.setattr(IntegerWeight, "multiply", multiply)


def dilations_kept(patch):
    def keep(node):
        node.attributes.add(ir.AttrInt64s("dilations", [1, 1]))

    patch.setattr(simplify_pooling, "_drop_idle_attributes", keep)


def one_zero_point(patch):
    patch.setattr(integer_weight, "_span", lambda values: 0)
    patch.setattr(IntegerWeight, "container", lambda *_, **__: (np.uint8, 128))


def quantized_conv(m, x, weight_scale=0.003):
    return F.conv2d(rounded(x, 0.03), rounded(m.conv.weight, weight_scale, -63, 63), m.conv.bias)


def with_gamma(*gammas):
    def run(m, x):
        gamma, ones = torch.tensor([*gammas, *[1.0] * (8 - len(gammas))]), torch.ones(8)
        return rounded(F.batch_norm(quantized_conv(m, x), 0 * ones, ones, gamma, ones), 0.02)

    return run


def own_zero_points(m, x):
    weight = m.conv.weight + torch.linspace(-0.2, 0.2, 8).view(-1, 1, 1, 1)
    zero_points = torch.linspace(120, -120, 8).int()
    weight = torch.fake_quantize_per_channel_affine(
        weight, torch.full((8,), 0.0016), zero_points, 0, -128, 127
    )
    return rounded(F.conv2d(rounded(x, 0.03), weight), 0.03)


# With None, no switch turns the guard off, or this onnxruntime does not show the fault.
HAZARDS = {
    "float weights": (lambda m, x: rounded(m.conv(rounded(x, 0.03)), 0.01), plain_q),
    "float Gemm": (lambda m, x: rounded(m.linear(rounded(x.flatten(0, 2), 0.03)), 0.01), plain_q),
    "two quantizers": (lambda m, x: rounded(rounded(x, 0.03), 0.047), plain_q),
    "two quantizers and a pool": (
        lambda m, x: rounded(F.max_pool2d(rounded(x, 0.03), 2), 0.047),
        plain_q,
    ),
    "softmax": (lambda m, x: rounded(rounded(x, 0.03).softmax(-1), 0.003, 0, 255), plain_q),
    "ceil_mode": (
        lambda m, x: rounded(F.avg_pool2d(rounded(x, 0.03), 3, 2, 1, True), 0.0137),
        plain_q,
    ),
    "dilations": (lambda m, x: rounded(F.avg_pool2d(rounded(x, 0.03), 3), 0.0137), dilations_kept),
    "resize": (
        lambda m, x: rounded(F.interpolate(rounded(x, 0.03), (17, 19), mode="bilinear"), 0.03),
        None,
    ),
    "weight only": (
        lambda m, x: x @ rounded(m.linear.weight.T.contiguous(), 0.003),
        weights_as_dq,
    ),
    "coarse bias": (
        lambda m, x: rounded(
            F.conv2d(rounded(x, 1.0), rounded(m.conv.weight, 0.1), m.conv.bias), 0.0007
        ),
        any_bias_scale,
    ),
    "bias overflow": (with_gamma(1e-9, -1e-9), no_room_for_bias),
    "dead and negative channels": (with_gamma(0.0, -1.0, -0.3), gain_into_codes),
    "zero points": (own_zero_points, one_zero_point),
    "a product before a floor": (
        lambda m, x: (
            ((rounded(x, 0.25) @ rounded(m.linear.weight.T, 0.03)) / 0.7).floor().clamp(-8, 7)
        ),
        None,
    ),
    "a ReLU before 4 bits": (lambda m, x: rounded(quantized_conv(m, x).relu(), 0.2, -8, 7), None),
    "a pool on 4 bits": (lambda m, x: F.max_pool2d(rounded(x, 0.2, 0, 15), 2), None),
}


def wrong_share(model, x, run=lambda proto, x: run_stock(proto, x)[0]):
    return np.mean(~(np.abs(run(export(model, x).model, x) - eager(model, x)) < 1e-5))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", HAZARDS)
def test_right_with_the_guard_and_wrong_without(name, monkeypatch):
    function, remove_guard = HAZARDS[name]
    model, x = Lambda(function, conv=nn.Conv2d(3, 8, 3), linear=nn.Linear(12, 64)), images(8)
    assert wrong_share(model, x) < 0.003
    if remove_guard is None:
        return
    remove_guard(monkeypatch)
    without_the_check(monkeypatch)
    proto = export(model, x).model
    try:
        (actual,) = run_stock(proto, x)
    except Exception as error:
        actual = np.nan if "ONNXRuntimeError" in str(error) else pytest.fail(str(error))
    assert np.mean(~(np.abs(actual - eager(model, x)) < 1e-5)) > 0.01


def full_range_conv():
    def run(m, x):
        weight = rounded(m.conv.weight, 0.0005, -127, 127)
        return rounded(F.conv2d(rounded(x, 0.02), weight), 0.02)

    return Lambda(run, conv=nn.Conv2d(32, 16, 3)), torch.randn(2, 32, 6, 6)


def dynamic_linear():
    model = nn.Sequential(nn.Linear(64, 32))
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig())
    return model, torch.randn(8, 64)


@pytest.mark.parametrize("build", [full_range_conv, dynamic_linear])
def test_saturation(build, tmp_path, monkeypatch):
    def emulated(proto, x):
        return on_haswell(proto, x, tmp_path)

    model, x = build()
    assert "stored as uint8" in export(model, x).summary
    assert wrong_share(model, x, emulated) < 0.01
    monkeypatch.setattr(integer_weight, "INT16_MAX", 2**30)
    without_the_check(monkeypatch)
    assert wrong_share(model, x, emulated) > 0.2
