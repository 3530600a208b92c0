"""Binary and ternary weights, and activations of one bit."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from helpers import calibrated, eager, export, images
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._cli.main import main
from qonnx_torch import Rule, load_quantized

pytestmark = pytest.mark.filterwarnings("ignore:Quantization has ruined", "ignore:.*bias rounding")


def net():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 32, 3, bias=False), nn.Conv2d(32, 4, 1)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).eval()


def levels_in_each_channel(proto, shape):
    """Of the one integer tensor with that shape."""
    arrays = map(onnx.numpy_helper.to_array, proto.graph.initializer)
    (codes,) = (array for array in arrays if array.shape == shape)
    return {len(np.unique(row)) for row in codes}


@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
@pytest.mark.parametrize(("bits", "levels"), [(1, 2), ("ternary", 3), (2, 4)])
def test_the_file_and_a_checkpoint_have_those_levels(bits, levels, rounding):
    qmodel, x = calibrated(net(), images(16), weight_bits=bits, rounding=rounding), images()
    result = export(qmodel, x, pack_weights=False)
    assert levels_in_each_channel(result.model, (32, 16, 3, 3)) == {levels}
    assert "3 of 3 run in integers" in result.summary
    expected = eager(qmodel, x)
    np.testing.assert_allclose(
        Session(result.model).run(x.numpy())[0], expected, atol=0.02 * np.ptp(expected)
    )
    np.testing.assert_array_equal(eager(load_quantized(net(), qmodel.state_dict()), x), expected)


def test_each_further_level_lowers_the_error():
    x, unseen = images(16), images(8)
    models = (calibrated(net(), x, weight_bits=bits) for bits in (1, "ternary", 2))
    errors = [np.square(eager(each, unseen) - eager(net(), unseen)).mean() for each in models]
    assert errors[0] > errors[1] > errors[2]


def test_a_network_of_one_bit_trains_and_exports():
    x, teacher = images(16), net()
    qmodel = calibrated(net(), x, weight_bits=1, activation_bits=1, rounding="nearest").train()
    optimizer, losses = torch.optim.Adam(qmodel.parameters(), 3e-3), []
    for _ in range(30):
        optimizer.zero_grad()
        (loss := (qmodel(x) - teacher(x).detach()).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    assert export(qmodel.eval(), x).parity.ok


def test_the_command_takes_ternary_weights(tmp_path):
    source, data, path = (str(tmp_path / name) for name in ("f.onnx", "x.npy", "q.onnx"))
    with pytest.warns(UserWarning, match="no quantizer"):
        onnx.save(export(net(), images()).model, source)
    np.save(data, images(16))
    for option in (["--weight-bits", "ternary"], ["--rule", "2*=weight_bits:ternary"]):
        assert main(["quantize", source, data, "-o", path, "--target", "qnn", *option]) < 2
        assert levels_in_each_channel(onnx.load(path), (32, 16, 3, 3)) == {3}


@pytest.mark.parametrize("bits", [1, "ternary"])
def test_groups_need_more(bits):
    rules = {"0": Rule(weight_bits=bits, group_size=16)}
    with pytest.raises(QonnxError, match=f"at least 2 and at most 8 bits, not {bits}"):
        calibrated(nn.Sequential(nn.Linear(32, 8)), torch.randn(8, 32), rules=rules)
