import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import SmallResNet, calibrated, images, relative_error, tops
from qonnx_runtime import QonnxError
from qonnx_torch import PACT, Rule, quantize


def test_quantizers_stand_where_integer_kernels_need_them():
    assert set(tops(calibrated(SmallResNet(), images()))) == {
        *("stem.0.conv2d_input", "stem.2.relu", "block.relu.relu", "block.bn2.batch_norm"),
        *("block.relu.relu_1", "adaptive_avg_pool2d"),
    }


def test_a_users_pact_is_not_doubled():
    model = nn.Sequential(PACT(), nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), PACT(), nn.Conv2d(4, 4, 1))
    assert list(tops(calibrated(model, images()))) == ["4.conv2d"]


def test_it_is_close_to_float_and_coarser_with_fewer_bits():
    model, x = SmallResNet().eval(), images(32)
    options = [
        {},
        *({"rules": {"*": Rule(**{name: 3})}} for name in ("weight_bits", "activation_bits")),
    ]
    models = (calibrated(model, x, rounding="nearest", **each) for each in options)
    fine, *coarse = (relative_error(each(x), model(x)) for each in models)
    assert 0 < fine < 0.01
    assert min(coarse) > 5 * fine


def test_layer_inputs_have_the_asked_number_of_levels():
    model, seen = calibrated(SmallResNet(), images(), activation_bits=3), []
    model.block.conv2.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(images())
    # Each channel has a step of its own.
    assert max(len(channel.unique()) for channel in seen[0].unbind(1)) == 8


def test_the_result_is_the_users_model_and_theirs_is_untouched():
    model, x = SmallResNet().train(), images()
    model.stem[1].eval()
    state, data = copy.deepcopy(model.state_dict()), x.clone()
    qmodel = quantize(model, [x], verbose=False)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert "forward" not in vars(model)
    assert torch.equal(x, data)
    assert type(qmodel) is SmallResNet
    assert len(qmodel.stem) == 4
    assert [m.training for m in qmodel.modules()] == [m.training for m in model.modules()]
    assert inspect.signature(qmodel.forward) == inspect.signature(model.forward)


def test_every_way_to_call_it_gives_the_same():
    model, x = calibrated(SmallResNet(), images()), images()
    expected = model(x)
    assert torch.equal(model.forward(x), expected)
    assert torch.equal(model.head(model.features(x)), expected)
    assert torch.equal(torch.compile(model, backend="eager")(x), expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_it_trains(autocast):
    x, labels = images(20), torch.arange(20) % 5
    model = calibrated(SmallResNet(), x).train()
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
    for _ in range(40):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            losses.append(F.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert losses[-1] < 0.6 * losses[0]


def test_gradients_are_those_of_the_float_model_at_16_bits():
    model, x = SmallResNet().eval(), images()
    qmodel = calibrated(model, x, weight_bits=16, activation_bits=16)
    (model(x).square().sum() + qmodel(x).square().sum()).backward()
    for ours, theirs in zip(qmodel.parameters(), model.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.05


def test_each_kind_of_batch():
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(16, 4)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=16)
    expected = quantize(model, [x])(x)
    for batches in (x, [(x,)], [{"input": x}], iter([x]), loader):
        assert torch.equal(quantize(model, batches)(x), expected)
    labelled = quantize(model, [(x, "labels")], forward=lambda model, batch: model(batch[0]))
    assert torch.equal(labelled(x), expected)


def test_every_batch_counts_whatever_the_order():
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(64, 4)
    for batches in ([x / 100, x], [x, x / 100], [0 * x, x]):
        assert relative_error(quantize(model, batches)(x), model(x)) < 0.02


def test_the_summary_gives_effective_bits_and_what_stayed_float(capsys):
    quantize(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 4, 2, groups=2)), [images()])
    summary = capsys.readouterr().out
    assert "bits" in summary
    assert "in eval mode: 1." in summary


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "empty"),
        (3, {}, "iterable"),
        ([images(), images() * float("nan")], {}, r"batch 1, 'stem.0' \(Conv2d\) takes NaN"),
        ([(images(), torch.zeros(4))], {}, "forward=lambda"),
        ([images()], {"weight_bits": 0}, "weight_bits"),
        ([images()], {"activation_bits": 17}, "activation_bits"),
        ([images()], {"ranges": "best"}, "ranges"),
        ([images()], {"percentile": 0.999}, "percentile"),
        ([images()], {"rules": {"neck": "float"}}, "matches no module"),
        ([images()], {"rules": {"head": "fp32"}}, "mode"),
        ([images()], {"rules": {"head": 8}}, "Rule"),
        ([images()], {"rules": {"*": "float"}}, "nothing to quantize"),
        ([images()], {"rules": {"stem": Rule(input_range=(-1, 1))}}, "zero is not one"),
    ],
)
def test_bad_input(batches, options, message):
    with pytest.raises(QonnxError, match=message):
        quantize(SmallResNet(), batches, **options)


def test_models_that_cannot_be_quantized():
    with pytest.raises(QonnxError, match="quantized already"):
        quantize(calibrated(SmallResNet(), images()), [images()])
    with pytest.raises(QonnxError, match="no Conv or Linear"):
        quantize(nn.ReLU(), [images()])
    with pytest.raises(QonnxError, match=r"nn\.Module"):
        quantize(torch.relu, [images()])
