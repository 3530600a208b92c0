"""`FloatFunctional`, and ordinary functions on quantized tensors."""

import copy

import numpy as np
import pytest
import torch
import torch.ao.nn.quantized as nnq
import torch.ao.quantization as tq
import torch.nn.functional as F
from torch import nn

from frontends import assert_like_pytorch, converted, engine, integer_layers, prepared, stubbed
from helpers import Lambda, eager, export, images, optimized_operators, run_stock
from qonnx_runtime import QonnxError, Session
from qonnx_torch import validate_parity

FUNCTIONAL = {
    "add": (lambda f, a, b: f.add(a, b), "QLinearAdd"),
    "add_relu": (lambda f, a, b: f.add_relu(a, b), "QLinearAdd"),
    "mul": (lambda f, a, b: f.mul(b, a), "QLinearMul"),
    "cat": (lambda f, a, b: f.cat([a, b.expand(-1, -1, 12, 12)], 1), None),
    "matmul": (lambda f, a, b: f.matmul(a, a.transpose(2, 3)), "QLinearMatMul"),
    "add_scalar": (lambda f, a, b: f.add_scalar(a, 7.3), None),
    "mul_scalar": (lambda f, a, b: f.mul_scalar(a, -0.37), None),
}


def test_no_method_is_forgotten():
    methods = {name for name in vars(nnq.FloatFunctional) if not name.startswith("_")}
    assert methods - {"forward"} == set(FUNCTIONAL)


@pytest.mark.parametrize("flow", [prepared, converted])
@pytest.mark.parametrize("name", FUNCTIONAL)
def test_float_functional(name, flow):
    call, kernel = FUNCTIONAL[name]
    stubs = {"a": tq.QuantStub(), "b": tq.QuantStub(), "out": tq.DeQuantStub()}
    model = Lambda(
        lambda m, a, b: m.out(call(m.f, m.a(a), m.b(b))), f=nnq.FloatFunctional(), **stubs
    )
    a, b = images(16), torch.rand(16, 3, 1, 1)
    model = flow(model, a, b)
    proto = export(model, a[:2], b[:2], strict=True).model
    assert_like_pytorch(proto, model, a, b)
    assert kernel is None or optimized_operators(proto)[kernel] == 1


def written(x):
    x = x.clone()
    x[:, 0] = x[:, 1].relu()
    return x


def other(x):
    return torch.quantize_per_tensor(x.dequantize(), 0.0171, 100, x.dtype)


METHODS = {
    "views": lambda x: x.permute(0, 2, 1, 3).contiguous().view(x.size(0), -1)[:, 3::2],
    "chunk": lambda x: torch.cat(x.chunk(3, 1)[::-1], 2),
    "cat of two scales": lambda x: torch.cat([x, other(x)], 1),
    "index": lambda x: x.index_select(1, torch.tensor([2, 0])).flip(2),
    "setitem": written,
    "relu_": lambda x: (y := x.clone(), y.relu_())[0],
    "hardtanh_": lambda x: F.hardtanh(x.clone(), -0.52, 1.17, inplace=True),
    "clamp": lambda x: x.clamp(min=-0.52),
    "threshold": lambda x: F.threshold(x, 0.31, -1.0),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "hardsigmoid": F.hardsigmoid,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.13),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "padded avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "global pool": lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x, 6), 1),
    "mean": lambda x: x[..., :4].contiguous().mean(3),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), value=0.4),
    "reflect": lambda x: F.pad(x, (1, 2, 0, 1), mode="reflect"),
    "shuffle": lambda x: F.channel_shuffle(x[:, :2], 2),
    "max": lambda x: x.max(1).values,
    "topk": lambda x: x.topk(3).values,
    "int_repr": lambda x: (x.int_repr().float() - x.q_zero_point()) * x.q_scale(),
    "is_quantized": lambda x: x if x.is_quantized else -x,
}


@pytest.mark.filterwarnings("error:PyTorch")
@pytest.mark.parametrize("name", METHODS)
def test_tensor_methods(name):
    function = Lambda(lambda m, x: METHODS[name](x))
    model = nn.Sequential(nnq.Quantize(0.0313, 120, torch.quint8), function, nnq.DeQuantize())
    assert_like_pytorch(export(model, images(2)).model, model, images(16))


@pytest.mark.filterwarnings("error:PyTorch")
@pytest.mark.parametrize("zero_point", [120, 121])
@pytest.mark.parametrize("after_conv", [False, True])
@pytest.mark.parametrize("name", ["avg_pool", "padded avg_pool", "global pool", "bilinear"])
def test_averages_round_their_ties_as_pytorch_does(name, after_conv, zero_point):
    """Which way depends on the zero point, and on the layout that a convolution leaves."""
    model = converted(stubbed(*[nn.Conv2d(3, 3, 1)] * after_conv), images())
    model[-2].zero_point = zero_point if after_conv else torch.tensor([zero_point])
    model.insert(-1, Lambda(lambda m, x: METHODS[name](x)))
    assert_like_pytorch(export(model, images()).model, model, images(64))


def test_a_concatenation_to_another_scale():
    model = Lambda(lambda m, x: m.f.cat([x, F.max_pool2d(x, 3, 1, 1)], 1), f=nnq.QFunctional())
    model.f.scale, model.f.zero_point = 0.0297, 101
    model = nn.Sequential(nnq.Quantize(0.0313, 120, torch.quint8), model, nnq.DeQuantize())
    proto = export(model, images()).model
    assert optimized_operators(proto)["QLinearConcat"] == 1
    assert_like_pytorch(proto, model, images(), share=0)


def test_a_transposed_convolution_is_right_or_the_summary_blames_pytorch():
    conv, x = nn.ConvTranspose2d(3, 8, 4, 2, 1), images()
    with engine("onednn"):
        model = converted(stubbed(copy.deepcopy(conv)), x)
        result = export(model, x)
    step, expected = model[1].scale, eager(conv, x)
    assert np.abs(run_stock(result.model, x)[0] - expected).max() < 3 * step
    is_broken = np.abs(eager(model, x) - expected).max() > 3 * step
    assert ("does not compute the convolution" in result.summary) == is_broken


class Span(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.conv, self.dequant = tq.QuantStub(), nn.Conv2d(3, 8, 3), tq.DeQuantStub()
        self.mean = torch.tensor([0.4, 0.5, 0.3]).view(1, 3, 1, 1)

    def forward(self, x):
        x = self.quant(x)
        self.mean = self.mean.type_as(x)
        return self.dequant(self.conv((x - self.mean) * 255))


def test_a_model_that_crashes_in_pytorch_gets_its_meaning_stated():
    x = torch.rand(4, 3, 9, 9)
    model = converted(Span(), x)
    with pytest.raises(RuntimeError):
        model(x)
    with pytest.warns(UserWarning, match="PyTorch"):
        result = export(model, x)
    assert "type_as" in result.summary
    assert "its dequantized values" in result.summary
    conv, centred = model.conv, (model.quant(x).dequantize() - model.mean) * 255
    y = F.conv2d(centred, conv.weight().dequantize(), conv.bias())
    expected = torch.fake_quantize_per_tensor_affine(y, conv.scale, conv.zero_point, 0, 255)
    assert np.mean(run_stock(result.model, x)[0] != expected.detach().numpy()) < 0.002


def test_a_mean_whose_ties_pytorch_breaks_in_float_gets_a_warning():
    """Over an outer axis it averages real values, so the scale's last bit decides each tie."""
    quantize = torch.ao.nn.quantized.Quantize(0.0039, 0, torch.quint8)
    model = Lambda(lambda m, x: m.quantize(x).mean(1).dequantize(), quantize=quantize)
    x = 0.5 * torch.rand(8, 2, 5, 5)
    with pytest.warns(UserWarning, match=r"rounds otherwise than the file, by one step.*mean"):
        proto = export(model, x).model
    assert np.abs(run_stock(proto, x)[0] - model(x).numpy()).max() == pytest.approx(0.0039, 1e-3)


def test_quantized_inputs_and_outputs_become_floats():
    x = images()
    quantize, conv, _ = converted(stubbed(nn.Conv2d(3, 8, 3)), x)
    result = export(conv, quantize(x))
    assert "the file has float ones" in result.summary
    expected = conv(quantize(x)).dequantize().numpy()
    assert np.mean(run_stock(result.model, x)[0] != expected) < 0.01


def test_a_hook_on_a_converted_convolution_counts():
    model = converted(stubbed(nn.Conv2d(3, 8, 3)), images())
    model[1].register_forward_hook(lambda module, args, y: y.relu())
    assert_like_pytorch(export(model, images()).model, model, images())


def test_a_float_reference_that_is_not_pytorchs_kernel_is_refused(monkeypatch):
    model = converted(stubbed(nn.Hardswish()), images())
    from qonnx_torch._export.frontends.converted import float_references

    monkeypatch.setitem(float_references._REFERENCES, "hardswish", lambda x, *_: F.silu(x))
    with pytest.raises(QonnxError, match=r"quantized hardswish in '1'.*steps from"):
        export(model, images())


def test_parity_notices_another_converted_model():
    model = converted(stubbed(nn.Conv2d(3, 8, 3)), images())
    proto = export(model, images()).model
    assert validate_parity(model, proto, (images(),)).ok
    model[1].scale *= 1.02
    assert not validate_parity(model, proto, (images(),)).ok


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_a_dynamic_recurrent_layer_takes_any_length(kind, dtype):
    def call(m, x):
        y, state = m.rnn(x)
        last = torch.cat(state if kind is nn.LSTM else [state])
        return torch.cat([y.flatten(), last.flatten()])

    model = tq.quantize_dynamic(Lambda(call, rnn=kind(6, 8, 2, bidirectional=True)), dtype=dtype)
    result = export(model, torch.randn(5, 2, 6), dynamic_shapes=({0: "time", 1: "batch"},))
    x = torch.randn(9, 3, 6)
    np.testing.assert_allclose(Session(result.model).run(x.numpy())[0], eager(model, x), atol=1e-5)
    assert integer_layers(result.model) == (8 if dtype is torch.qint8 else 0)


def test_rounding_ties_in_a_long_sequence_do_not_fail_parity():
    model = tq.quantize_dynamic(Lambda(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(8, 256)))
    report = export(model, torch.randn(200, 16, 8), dynamic_shapes={}).parity
    (state,) = (row for row in report.layers if row.name == "rnn.state")
    assert state.cause == "rounding ties"


@pytest.mark.parametrize("x", [torch.zeros(2, 9), 1e-4 * torch.randn(2, 9), -torch.rand(2, 9)])
def test_dynamic_ranges_at_their_edges(x):
    model = tq.quantize_dynamic(nn.Sequential(nn.Linear(9, 4, bias=False)))
    (actual,) = run_stock(export(model, torch.randn(2, 9)).model, x)
    np.testing.assert_allclose(actual, eager(model, x), rtol=1e-5)
