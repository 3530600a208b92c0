import numpy as np
import pytest
import torch
from torch import nn

from frontends import integer_layers
from helpers import (
    Lambda,
    SmallResNet,
    assert_mostly_same_codes,
    calibrated,
    export,
    images,
    integer_weights,
    on_haswell,
    relative_error,
    run_stock,
    tops,
)
from qonnx_runtime import QonnxError
from qonnx_torch import Rule, sensitivity


def levels(model, x):
    """For each weight in the file, the most distinct values in one channel."""
    weights = integer_weights(export(model, x, pack_weights=False).model)
    return [max(len(np.unique(row)) for row in weight) for weight in weights]


def mlp(depth=4):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def test_the_first_and_last_layers_keep_8_bits():
    x = torch.randn(64, 64)
    model = calibrated(mlp(), x, weight_bits=2, activation_bits=3)
    assert [count if count < 32 else "many" for count in levels(model, x)] == ["many", 4, 4, "many"]
    assert [top if top < 127 else 255 for top in tops(model).values()] == [255, 7, 7, 255]


def test_by_type_glob_and_name_with_the_later_winning():
    rules = {nn.Linear: Rule(weight_bits=4), "[24]": Rule(weight_bits=3), "4": Rule(weight_bits=2)}
    x = torch.randn(64, 64)
    assert levels(calibrated(mlp(), x, rules=rules), x) == [16, 8, 4, 16]


def test_a_shortcut_keeps_8_bits_beside_a_low_bit_layer():
    found = tops(calibrated(SmallResNet(), images(), rules={"block": Rule(activation_bits=2)}))
    low = {name for name, top in found.items() if top == 3}
    assert low == {"block.conv1.conv2d_input", "block.relu.relu"}


def test_16_bit_activations():
    model, x = SmallResNet().eval(), images(16)
    qmodel = calibrated(model, x, rules={"block": Rule(activation_bits=16)})
    assert [name for name, top in tops(qmodel).items() if top == 65535] == [
        "block.conv1.conv2d_input",
        "block.conv2.conv2d_input",
    ]
    assert "stem.2.relu" not in tops(qmodel)
    assert_mostly_same_codes(export(qmodel, x).model, qmodel, x, share=0.1)


@pytest.mark.parametrize(
    ("mode", "weights", "layers"), [("float", 2, 2), ("weight_only", 4, 2), ("dynamic", 4, 4)]
)
def test_modes(mode, weights, layers):
    model, x = SmallResNet().eval(), images(16)
    qmodel = calibrated(model, x, rules={"block": mode})
    assert not [name for name in tops(qmodel) if name.startswith("block.conv")]
    proto = export(qmodel, x).model
    assert (len(integer_weights(proto)), integer_layers(proto)) == (weights, layers)
    assert relative_error(qmodel(x), model(x)) < 0.01
    assert_mostly_same_codes(proto, qmodel, x, share=0.1)


@pytest.mark.filterwarnings("ignore:Quantization has ruined")
def test_precise_layers_cope_with_outlier_channels(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 16, 3), nn.SiLU(), nn.Conv2d(16, 8, 3)), images(16)
    # No factor can pass a SiLU, so equalization is of no help.
    model[0].weight.data[2] *= 100
    model[2].weight.data[:, 2] /= 100
    static, precise = (calibrated(model, x, rules={"*": mode}) for mode in ("static", "precise"))
    assert relative_error(precise(x), model(x)) < relative_error(static(x), model(x)) / 5
    assert tops(precise) == {"0.conv2d_input": 255, "2.conv2d_input": 255}
    proto = export(precise, x).model
    assert integer_layers(proto) == 2
    np.testing.assert_allclose(on_haswell(proto, x, tmp_path), run_stock(proto, x)[0], atol=1e-5)


def test_a_dynamic_layer_follows_its_input_trains_and_does_not_saturate(tmp_path):
    model, x = nn.Linear(64, 16), torch.randn(8, 64)
    qmodel = calibrated(model, x, rules={"*": "dynamic"})
    assert 0 < relative_error(qmodel(50 * x), model(50 * x)) < 0.03
    proto = export(qmodel, x).model
    assert integer_weights(proto)[0].dtype == np.int8
    np.testing.assert_allclose(on_haswell(proto, x, tmp_path), run_stock(proto, x)[0], atol=1e-6)
    qmodel(x.requires_grad_()).sum().backward()
    assert relative_error(x.grad[0], model.weight.sum(0)) < 0.05


def test_embeddings_and_transposed_convolutions_can_be_weight_only():
    model = Lambda(
        lambda m, ids: m.up(m.table(ids)), table=nn.Embedding(30, 8), up=nn.ConvTranspose1d(6, 4, 2)
    )
    ids = torch.randint(30, (4, 6))
    qmodel = calibrated(model, ids, rules={"*": "weight_only"})
    assert [w.shape for w in integer_weights(export(qmodel, ids).model)] == [(30, 8), (6, 4, 2)]
    assert 0 < relative_error(qmodel(ids), model(ids)) < 0.02


def test_camera_frames_enter_without_loss():
    conv = nn.Conv2d(3, 3, 1, bias=False)
    conv.weight.data = torch.eye(3).view(3, 3, 1, 1)
    model = Lambda(lambda m, frames: m.conv(frames / 255), conv=conv)
    dim, bright = (torch.randint(n, (4, 3, 16, 16), dtype=torch.uint8) for n in (90, 256))
    rule = Rule(input_range=(0, 1), weight_bits=16)
    qmodel = calibrated(model, dim, rules={"conv": rule}, learn_ranges=True)
    (actual,) = run_stock(export(qmodel, dim).model, bright)
    np.testing.assert_allclose(actual, bright / 255, atol=1e-6)
    at_8_bits = calibrated(model, dim, rules={"conv": Rule(input_range=(0, 1))})
    assert tops(at_8_bits)["conv.conv2d_input"] == 255


@pytest.mark.parametrize(
    "options", [{"input_range": (1, 2)}, {"input_range": 3}, {"weight_bits": 0}]
)
def test_a_bad_rule(options):
    with pytest.raises(QonnxError, match=next(iter(options))):
        Rule(**options)


@pytest.mark.parametrize("rule", [Rule(weight_bits=2), Rule(activation_bits=2)])
@pytest.mark.parametrize("culprit", ["block.conv1", "block.conv2"])
def test_sensitivity_ranks_the_coarse_layer_first(culprit, rule):
    x = images(16)
    qmodel = calibrated(
        SmallResNet(), x, rules={culprit: rule}, bias_correction=False, smoothing=False
    )
    table = sensitivity(qmodel, x.split(8))
    assert [len(table.layers), table.layers[0].name] == [4, culprit]
    assert table.layers[0].decibels < table.layers[1].decibels - 6
    assert culprit in str(table).splitlines()[2]
