"""Code that plain torch.export refuses, or silently gets wrong."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import Lambda, assert_same_floats, eager, export, run_stock
from qonnx_runtime import QonnxError


class UpperBound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, low, levels):
        ratio = (2 - levels) / levels
        ratio[levels % 2 == 1] = -1.0
        return low * ratio


class Floor(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.floor()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class Staircase(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, low, high, scale):
        return low + scale * Floor.apply((x.clamp(low, high + scale / 4) - low) / scale)

    @staticmethod
    def symbolic(graph, *inputs):
        raise AssertionError("a user's symbolic must never be called")


class ResearchQuantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.low = nn.Parameter(torch.tensor([-1.3]))
        self.register_buffer("levels", torch.tensor([16.0]))
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("enabled", torch.tensor([1]))

    def forward(self, x):
        if self.enabled[0] != 1:
            return x
        high = UpperBound.apply(self.low, self.levels)
        self.scale.data.copy_((high - self.low) / (self.levels - 1))
        return Staircase.apply(x, self.low, high, self.scale)


def test_functions_that_call_and_feed_other_functions():
    model = nn.Sequential(ResearchQuantizer(), nn.Linear(8, 8), ResearchQuantizer())
    proto = export(model, torch.randn(2, 8)).model
    assert model[0].scale == 1
    assert_same_floats(proto, model, torch.randn(50, 8))


def rewritten_scale(m, x):
    m.scale.fill_(2.0)
    first = x * m.scale
    m.scale.fill_(5.0)
    return first + x * m.scale


def assigned_data(m, x):
    y = x * 3
    alias = y
    y.data = y.data.round()
    return alias + 1


def filled_constant(m, x):
    table = torch.zeros(3, 4)
    row = table[1]
    table[0] = x[0]
    row += x.sum(0)
    return table.T + x.mean()


def filled_output(m, x):
    result = torch.zeros(4)
    torch.add(x[0], 1, out=result)
    return result


def kept_activation(m, x):
    m.last = x.relu()
    m.scale = m.scale.type_as(x)
    return m.last * m.scale


def written_input(m, x):
    x[:, :2] *= 2
    return x


def under_no_grad(m, x):
    with torch.no_grad():
        y = x * float(m.scale.numpy()[0])
    with torch.enable_grad():
        return y + 1


TRAPS = [rewritten_scale, assigned_data, filled_constant, filled_output, kept_activation]
TRAPS += [written_input, under_no_grad, lambda m, x: x.clamp(0, 1.05), lambda m, x: x]


@pytest.mark.parametrize("forward", TRAPS)
def test_traps(forward):
    model = Lambda(forward, scale=torch.full((1,), 1.5))
    assert_same_floats(export(model, torch.randn(2, 4)).model, model, torch.randn(5, 4))


def test_attention_under_a_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    model = Lambda(lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask), encoder=encoder)
    x, mask = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    (actual,) = run_stock(export(model, x, mask).model, x, mask)
    assert torch.backends.mha.get_fastpath_enabled()
    np.testing.assert_allclose(actual, model.eval()(x, mask).detach(), atol=1e-5)


def test_the_callers_autocast_and_inference_mode_do_not_leak_in():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu"), torch.inference_mode():
        proto = export(model, x).model
    assert_same_floats(proto, model, x)


def test_a_users_rounding_after_a_float_layer_is_no_false_alarm():
    def forward(m, x):
        y = m.linear(x)
        return (y * 3000).floor() + (y * 2000).int() + y.sign() + (y > 0.1)

    model, x = Lambda(forward, linear=nn.Linear(300, 300)), torch.randn(200, 300)
    result = export(model, x)
    assert (run_stock(result.model, x)[0] != eager(model, x)).any()
    assert any(row.cause == "rounding ties" for row in result.parity.layers)


def drifting(m, x):
    m.scale.copy_(torch.maximum(m.scale, x.abs().max()))
    return x / m.scale


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, "branches on the values"),
        (lambda m, x: torch.from_numpy(np.tanh(x.numpy())), "NumPy"),
        (lambda m, x: (x + torch.rand(4)).floor(), "other outputs each time"),
        (drifting, "other outputs each time"),
        (lambda m, x: x @ x, "PyTorch itself fails"),
        (lambda m, x: torch.special.bessel_j0(x), "cannot translate"),
    ],
)
def test_refusals_name_the_module_and_the_line(forward, message):
    model = nn.Sequential(nn.ReLU(), Lambda(forward, scale=torch.zeros(1)))
    with pytest.raises(QonnxError, match=message) as caught:
        export(model, torch.randn(2, 4))
    assert "'1'" in str(caught.value)
    assert "test_capture.py:" in str(caught.value)


def test_code_that_behaves_differently_under_export_is_caught():
    model = Lambda(lambda m, x: x * 2 if type(x) is not torch.Tensor else x)
    with pytest.raises(QonnxError, match="not the model's"):
        export(model, torch.randn(2, 4))
