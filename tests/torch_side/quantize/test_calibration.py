import copy
import gc

import pytest
import torch
from torch import nn

from helpers import Lambda, SmallResNet, calibrated, images, relative_error
from qonnx_runtime import QonnxError
from qonnx_torch import Rule, calibrate, quantize


def input_range(x, **options):
    model = calibrated(nn.Linear(x.shape[1], 3), x, smoothing=False, min_sqnr=0, **options)
    return model.qonnx_linear_input_range


def test_each_kind_of_range():
    x = torch.randn(50_000, 4) ** 3
    torch.testing.assert_close(input_range(x, ranges="min_max"), torch.stack(x.aminmax()))
    expected = x.flatten().quantile(torch.tensor([0.01, 0.99]))
    actual = input_range(x, ranges="percentile", percentile=99)
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0)


def test_least_error_beats_the_others_at_few_bits():
    model, x = nn.Linear(16, 16), torch.randn(4000, 16) ** 3
    errors = {
        ranges: relative_error(
            calibrated(model, x, ranges=ranges, rules={"*": Rule(activation_bits=4)})(x), model(x)
        )
        for ranges in ("least_error", "min_max", "percentile")
    }
    assert min(errors, key=errors.get) == "least_error"


def test_bias_correction_removes_the_mean_error():
    model, x = nn.Linear(64, 64, bias=False), 3 + torch.randn(2000, 64)
    rules = {"*": Rule(weight_bits=3)}
    corrected, plain = (
        (calibrated(model, x, rules=rules, bias_correction=on)(x) - model(x)).mean(0).norm()
        for on in (True, False)
    )
    assert corrected < plain / 20


def test_smoothing_saves_a_layer_with_outlier_channels():
    model, x = nn.Linear(64, 64), torch.randn(2000, 64)
    x[:, 3] *= 200
    model.weight.data[:, 3] /= 200
    smoothed, plain = (
        relative_error(calibrated(model, x, smoothing=on, min_sqnr=0)(x), model(x))
        for on in (True, False)
    )
    assert smoothed < plain / 10


@pytest.mark.parametrize("batch_count", [1, 4])
def test_smoothing_leaves_room_for_neurons_that_the_sample_never_fired(batch_count):
    def activations(rows):
        x = 0.05 * torch.rand(rows, 1024) + 5 * (torch.rand(rows, 1024) < 0.003)
        x[:, 3] = 20 * torch.rand(rows)
        return x

    model, unseen = nn.Linear(1024, 16, bias=False), activations(500)
    model.weight.data[:, 3] /= 20
    batches = activations(120).chunk(batch_count)
    qmodel = quantize(model, batches, rounding="nearest", min_sqnr=0, verbose=False)
    assert relative_error(qmodel(unseen), model(unseen)) < 0.1


@pytest.mark.parametrize("function", [nn.GELU, nn.Hardswish, nn.SiLU, nn.Hardsigmoid, nn.Tanh])
@pytest.mark.parametrize("is_returned", [False, True])
def test_no_level_is_spent_where_the_next_function_is_flat(function, is_returned):
    def forward(m, x):
        return m.c(m.b(y := m.a(x))), y if is_returned else None

    model = Lambda(forward, a=nn.Conv1d(4, 8, 1), b=function(), c=nn.Conv1d(8, 4, 1))
    model.a.bias.data[0], x = -400, torch.randn(32, 4, 16)
    qmodel = calibrated(model, x, min_sqnr=0)
    calibrate(qmodel, [x], verbose=False)
    judged = int(is_returned)
    assert relative_error(qmodel(x)[judged], model(x)[judged]) < 0.04


def test_memory_does_not_grow_with_the_batches():
    counts = []

    def batches():
        for index in range(300):
            if 100 <= index < 105 or index >= 295:
                gc.collect()
                counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
            yield torch.randn(8, 4)

    quantize(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), batches(), verbose=False)
    assert max(counts[5:]) <= max(counts[:5])


def test_a_progress_bar_shows_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    quantize(nn.Linear(4, 4), [torch.randn(2, 4)] * 3)
    assert "Calibrating" in capsys.readouterr().err


def test_calibrating_again_is_like_starting_afresh():
    model, x = SmallResNet().eval(), 7 * images(16)
    qmodel = calibrated(model, images(), activation_bits=4).train()
    clips = [id(parameter) for parameter in qmodel.parameters()]
    calibrate(qmodel, [x], verbose=False)
    assert qmodel.training
    assert [id(parameter) for parameter in qmodel.parameters()] == clips
    assert torch.equal(qmodel.eval()(x), calibrated(model, x, activation_bits=4)(x))


def test_a_failed_calibration_changes_nothing():
    qmodel = calibrated(
        nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)), torch.randn(9, 4)
    )
    before = copy.deepcopy(qmodel.state_dict())
    batches = [torch.randn(9, 4) * torch.tensor([1, 1, 99, 1])] * 20 + [
        torch.full((2, 4), torch.inf)
    ]
    with pytest.raises(QonnxError, match=r"batch 20, '0' \(Linear\) takes NaN or infinity"):
        calibrate(qmodel, batches)
    torch.testing.assert_close(qmodel.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(QonnxError, match="a model from quantize"):
        calibrate(nn.Linear(4, 4), batches)


@pytest.mark.parametrize("alpha", [1, 100])
def test_a_residual_branch_spends_no_levels_on_what_the_relu_drops(alpha):
    def block(m, x):
        shortcut = m.a(x).relu()
        return m.c(torch.add(m.b(shortcut), shortcut, alpha=alpha).relu())

    model = Lambda(block, **{name: nn.Conv2d(3, 3, 1) for name in "abc"})
    model.a.bias.data.fill_(1)
    model.b.bias.data[0] = -50
    qmodel = calibrated(model, x := images(), smoothing=False)
    low, highest_addend = qmodel.b.qonnx_conv2d_range[0], qmodel.qonnx_relu_range[1]
    assert low == -highest_addend if alpha == 1 else low < -49
    assert relative_error(qmodel(x), model(x)) < 0.03


def test_the_whole_sample_chooses_the_ranges_of_a_model_with_one_output():
    """Only the first batch shows that the outlier matters, and the last ones are measured."""
    torch.manual_seed(0)
    model, rows = nn.Linear(4096, 1), torch.rand(32, 1, 4096)
    nn.init.constant_(model.weight[:, 0], 0.5)
    rows[0, 0, 0] = 40
    qmodel = quantize(model, list(rows), smoothing=False, rounding="nearest", verbose=False)
    torch.testing.assert_close(qmodel(rows[0]), model(rows[0]), rtol=0.03, atol=0)
