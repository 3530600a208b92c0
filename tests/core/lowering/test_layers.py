"""What layers become."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from frontends import integer_layers
from helpers import (
    Lambda,
    SmallResNet,
    assert_mostly_same_codes,
    assert_same_floats,
    batch_norm,
    calibrated,
    export,
    images,
    integer_weights,
    on_haswell,
    operators,
    optimized_operators,
    run_stock,
)
from qonnx_torch import PACT, HardSigmoid, HardSwish, Rule


def test_a_residual_net_runs_in_integers_from_end_to_end():
    model = calibrated(SmallResNet(), images(16))
    proto = export(model, images(1)).model
    onnx.checker.check_model(proto, full_check=True)
    assert [weight.dtype for weight in integer_weights(proto)] == [np.int8] * 4
    assert "BatchNormalization" not in operators(proto)
    fused = optimized_operators(proto)
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"]) == (3, 1, 1)
    assert (fused["QuantizeLinear"], fused["DequantizeLinear"]) == (1, 0)
    assert_mostly_same_codes(proto, model, images(64), share=0.05)


NETS = {
    "conv1d": (lambda: [nn.Conv1d(3, 8, 3), batch_norm(8, nn.BatchNorm1d), nn.ReLU6()], (3, 20)),
    "conv3d": (lambda: [nn.Conv3d(2, 4, 3, stride=2), nn.Hardtanh()], (2, 7, 7, 7)),
    "depthwise": (lambda: [nn.Conv2d(8, 8, 3, groups=8, padding="same"), HardSwish()], (8, 9, 9)),
    "grouped": (lambda: [nn.Conv2d(4, 8, 3, groups=2, dilation=2, bias=False)], (4, 9, 9)),
    "relu after pool": (
        lambda: [nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(8, 4, 1)],
        (3, 12, 12),
    ),
    "average pools": (
        lambda: [
            nn.Conv2d(3, 8, 3),
            nn.AvgPool2d(3),
            nn.AvgPool2d(2, 2, 1, True),
            nn.Conv2d(8, 4, 1),
        ],
        (3, 17, 17),
    ),
    "gates": (
        lambda: [
            nn.Conv2d(3, 8, 1),
            nn.SiLU(),
            nn.Conv2d(8, 8, 1),
            HardSigmoid(),
            nn.Conv2d(8, 4, 1),
        ],
        (3, 6, 6),
    ),
    "mlp": (
        lambda: [nn.Linear(20, 32), batch_norm(32, nn.BatchNorm1d), nn.Tanh(), nn.Linear(32, 9)],
        (20,),
    ),
    "sequences": (lambda: [nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 9, bias=False)], (5, 20)),
    "softmax": (lambda: [nn.Linear(9, 9), nn.Softmax(-1), nn.Linear(9, 9)], (9,)),
}


@pytest.mark.parametrize("name", NETS)
def test_each_kind_of_layer_runs_in_integers(name):
    layers, shape = NETS[name]
    model = calibrated(nn.Sequential(*layers()), torch.randn(64, *shape))
    result = export(model, torch.randn(8, *shape))
    count = sum(isinstance(layer, nn.Linear | nn.modules.conv._ConvNd) for layer in model)
    assert integer_layers(result.model) == count
    assert f"{count} of {count} run in integers" in result.summary
    # A flipped code can grow by a step in each layer after the first.
    unseen = torch.randn(32, *shape)
    assert_mostly_same_codes(result.model, model, unseen, share=0.05, steps=max(count - 1, 1))


@pytest.mark.parametrize(("weight_bits", "activation_bits"), [(2, 2), (4, 8), (8, 12), (16, 16)])
def test_other_bit_widths(weight_bits, activation_bits):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), batch_norm(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    rule = Rule(weight_bits=weight_bits, activation_bits=activation_bits)
    model = calibrated(model, images(), rules={"*": rule})
    proto = export(model, 2 * images()).model
    for weight in integer_weights(proto):
        assert max(len(np.unique(row)) for row in weight) <= 2**weight_bits
    assert len(integer_weights(proto)) == 2
    # One flipped input code of the last layer is as large as this many codes of 7 bits.
    steps = max(2 ** (7 - activation_bits), 1)
    assert_mostly_same_codes(proto, model, 2 * images(), share=0.05, steps=steps)


def test_negative_dead_and_faint_batch_norm_channels():
    model = nn.Sequential(nn.Conv2d(3, 6, 3), batch_norm(6))
    model[1].weight.data = torch.tensor([1.0, -1.0, 0.0, 1e-9, -1e-9, 1e-42])
    model[1].bias.data.fill_(0.7)
    model[0].weight.data[0] = 0
    model = calibrated(model, images())
    proto = export(model, images()).model
    assert optimized_operators(proto)["QLinearConv"] == 1
    assert_mostly_same_codes(proto, model, images(), share=0.002)


def test_a_float_layer_absorbs_its_batch_norm():
    model = nn.Sequential(nn.Conv2d(3, 6, 3), batch_norm(6)).eval()
    proto = export(model, images()).model
    assert list(operators(proto)) == ["Conv"]
    assert_same_floats(proto, model, images())


def test_quantize_leaves_no_layer_that_could_saturate(tmp_path):
    layers = [nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 16, 3)]
    x = torch.randn(2, 32, 8, 8)
    model = calibrated(nn.Sequential(*layers), x)
    proto = export(model, x).model
    assert [weight.dtype for weight in integer_weights(proto)] == [np.int8, np.int8]
    np.testing.assert_array_equal(on_haswell(proto, x, tmp_path), run_stock(proto, x)[0])
    assert_mostly_same_codes(proto, model, x, share=0.05)


def test_a_shared_layer_is_stored_once():
    model = Lambda(
        lambda m, x: m.linear(m.clip(m.linear(x))), linear=nn.Linear(9, 9, False), clip=PACT()
    )
    x = torch.randn(16, 9)
    model = calibrated(model, x, weight_bits=7)
    proto = export(model, x).model
    assert len(integer_weights(proto)) == 1
    assert_mostly_same_codes(proto, model, x)
