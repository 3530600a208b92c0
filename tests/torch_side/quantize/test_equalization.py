import pytest
import torch
from torch import nn

from helpers import (
    Lambda,
    SmallResNet,
    calibrated,
    export,
    images,
    optimized_operators,
    relative_error,
)


@torch.no_grad()
def residual_net():
    """With an outlier channel within the block, and another along the shortcut."""
    model = SmallResNet().eval()
    block = model.block
    writers_and_readers = (
        ([block.bn1], [block.conv2]),
        ([model.stem[1], block.bn2], [block.conv1, model.head]),
    )
    for channel, (writers, readers) in enumerate(writers_and_readers):
        for norm in writers:
            norm.weight[channel] *= 60
            norm.bias[channel] = 60
        for layer in readers:
            layer.weight[:, channel] /= 60
    return model


@torch.no_grad()
def net_without_norms():
    depthwise = nn.Conv2d(8, 8, 3, groups=8)
    layers = nn.Conv2d(3, 8, 3), nn.LeakyReLU(), depthwise, nn.ReLU(), nn.Conv2d(8, 4, 1)
    layers[0].weight[3] *= 100
    depthwise.weight[3] /= 100
    return nn.Sequential(*layers)


@pytest.mark.filterwarnings("ignore:Quantization has ruined")
@pytest.mark.parametrize("build", [residual_net, net_without_norms])
def test_outlier_channels_are_levelled_and_the_file_has_no_step_for_it(build):
    model, x = build(), images(32)
    options = {"rounding": "nearest", "rules": {"*": "static"}}
    equalized, plain = (calibrated(model, x, smoothing=on, **options) for on in (True, False))
    assert relative_error(equalized(x), model(x)) < relative_error(plain(x), model(x)) / 3
    kernels = optimized_operators(export(equalized, x[:2]).model)
    assert (kernels["QLinearConv"], kernels["QuantizeLinear"]) == (3, 1)
    assert not {"Mul", "QLinearMul", "BatchNormalization"} & kernels.keys()


@pytest.mark.parametrize(
    ("gate", "is_gate_first"), [(torch.sigmoid, False), (nn.functional.hardsigmoid, True)]
)
@torch.no_grad()
def test_levelling_passes_through_squeeze_and_excite(gate, is_gate_first):
    def forward(m, x):
        y = m.a(x)
        weights = gate(m.excite(y.mean((2, 3), keepdim=True)))
        return m.b(y + (weights * y if is_gate_first else y * weights))

    model = Lambda(forward, a=nn.Conv2d(3, 8, 3), excite=nn.Conv2d(8, 8, 1), b=nn.Conv2d(8, 4, 1))
    model.a.weight[3] *= 100
    for reader in (model.excite, model.b):
        reader.weight[:, 3] /= 100
    x, options = images(32), {"rounding": "nearest", "min_sqnr": 0}
    equalized, plain = (calibrated(model, x, smoothing=on, **options) for on in (True, False))
    assert relative_error(equalized(x), model(x)) < relative_error(plain(x), model(x)) / 3
    kernels = optimized_operators(export(equalized, x[:2]).model)
    assert (kernels["QLinearConv"], kernels["QLinearMul"], kernels["Mul"]) == (3, 1, 0)


def test_the_models_own_tensors_keep_their_scale():
    model, x = residual_net(), images(32)
    qmodel = calibrated(model, x)
    assert (qmodel.stem[2].qonnx_relu_equalization != 1).any()
    assert relative_error(qmodel.features(x), model.features(x)) < 0.02
    assert export(qmodel.stem, x).parity.ok
