"""`quantize` takes models as their authors wrote them."""

import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from frontends import integer_layers
from helpers import Lambda, calibrated, export, images, optimized_operators, relative_error, tops
from qonnx_models.detector import Detector
from qonnx_models.span import Span
from qonnx_runtime import QonnxError
from qonnx_torch import calibrate, export_quantized, in_float, quantize, validate_parity


def conv(inputs=3, outputs=3):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def in_place(m, x):
    y = m.a(x)
    y += m.b(x)
    y *= 0.5
    y -= 0.1
    return m.c(F.relu(y, inplace=True))


# The forward, and the kernels that must show in onnxruntime's optimized graph.
CONVOLUTIONAL = {
    "in place": (in_place, {"QLinearAdd": 1}),
    "gate": (lambda m, x: m.c(m.a(x) * m.b(x.mean((2, 3), True)).sigmoid()), {"QLinearMul": 1}),
    "broadcast add": (lambda m, x: m.c(m.a(x) + m.b(x[..., :1, :1])), {"QLinearAdd": 1}),
    "concatenation": (lambda m, x: m.c(torch.cat([m.a(x), m.b(x)], 2)), {"QLinearConcat": 1}),
    "nearest": (
        lambda m, x: m.c(F.interpolate(m.b(m.a(x)), scale_factor=2)),
        {"QuantizeLinear": 1},
    ),
    "bilinear": (lambda m, x: m.c(F.interpolate(m.b(m.a(x)), (9, 20), mode="bilinear")), {}),
    "shared": (lambda m, x: m.a(m.b(m.a(x)).relu()), {}),
    "functional": (lambda m, x: F.conv2d(weight=m.c.weight, input=m.b(m.a(x)), stride=2), {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_convolutional_patterns(name):
    function, kernels = CONVOLUTIONAL[name]
    model, x = Lambda(function, a=conv(), b=conv(), c=conv()), images(16)
    qmodel = calibrated(model, x)
    assert 0 < relative_error(qmodel(x), model(x)) < 0.05
    found = optimized_operators(export(qmodel, x[:2]).model)
    assert {kernel: found[kernel] for kernel in kernels} == kernels
    assert found["QLinearConv"] == 3


@pytest.mark.parametrize("sizes", [None, {}])
def test_attention_has_quantizers_on_its_layers_inputs_alone(sizes):
    model = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True, activation="gelu").eval()
    inputs = torch.randn(8, 5, 16), torch.randn(8, 7, 16)
    qmodel = calibrated(model, *inputs)
    assert len(tops(qmodel)) == 7
    assert all(name.endswith("_input") for name in tops(qmodel))
    assert 0 < relative_error(qmodel(*inputs), model(*inputs)) < 0.02
    assert integer_layers(export(qmodel, *inputs, dynamic_shapes=sizes).model) == 7


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extras: dict


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 20, bias=False)
        self.head.weight = self.embed.weight
        self.mix, self.bias = nn.Parameter(torch.randn(16, 16) / 4), nn.Parameter(torch.randn(16))

    def forward(self, ids, *, gain):
        x = self.embed(ids) @ self.mix
        x = torch.addmm(self.bias, x.flatten(0, 1), self.mix).view_as(x).cos() * gain
        return Result(self.head(x), {"hidden": x})


def test_tied_weights_products_keywords_and_structured_outputs():
    batch = {"ids": torch.randint(20, (8, 6)), "gain": torch.rand(8, 1, 1)}
    qmodel = quantize(model := Tied(), [batch], verbose=False)
    assert qmodel.head.weight is qmodel.embed.weight
    assert 0 < relative_error(qmodel(**batch).logits, model(**batch).logits) < 0.05
    proto = export_quantized(qmodel).model
    assert [output.name for output in proto.graph.output] == ["logits", "extras_hidden"]
    assert integer_layers(proto) == 3


def test_arithmetic_on_the_input_gets_one_quantizer():
    model = Lambda(lambda m, x: m.a((x - 0.4) * 255 + x.flip(3)), a=conv())
    assert len(tops(calibrated(model, images()))) == 2


def test_a_detectors_decoding_stays_float():
    names = tops(calibrated(Detector(), torch.rand(4, 1, 32, 32)))
    assert list(names)[-1] == "neck.2.silu"
    assert [name for name in names if "." not in name] == ["cat"]


def test_a_crushed_part_of_a_concatenation_is_named():
    def joined(gain):
        inner = Lambda(lambda m, x: torch.cat([m.a(x), gain * m.b(x)], 1), a=conv(), b=conv())
        return nn.Sequential(inner, conv(6))

    with pytest.warns(UserWarning, match=r"'0\.cat'.*part 0 only \d levels"):
        calibrated(joined(100), images())
    with warnings.catch_warnings(action="error"):
        calibrated(joined(2), images())


def test_span_overwrites_its_fused_weights_on_every_call():
    model, x = Span(width=8, depth=2, pixel_range=1).eval(), torch.rand(4, 3, 12, 12)
    torch.testing.assert_close(model(x), model.train()(x))
    qmodel = calibrated(model, x)
    for each in (model, qmodel):
        each.stem.skip.weight.data *= -1
    calibrate(qmodel, [x], verbose=False)
    assert 0 < relative_error(qmodel(x), model(x)) < 0.03
    proto = export(qmodel, x, dynamic_shapes=({0: "n", 2: "height", 3: "width"},)).model
    assert optimized_operators(proto)["QLinearConv"] == 10
    assert validate_parity(qmodel, proto, (torch.rand(1, 3, 40, 800),)).ok

    with pytest.raises(QonnxError, match=r"BranchedConv trains through other layers.*in_float"):
        qmodel.train()(x)
    with in_float(qmodel):
        torch.testing.assert_close(qmodel(x), model(x))
