"""Converted models of which only a TorchScript archive is left."""

import io

import pytest
import torch
import torch.ao.quantization as tq
from torch import nn
from torch.ao.nn.quantized import FloatFunctional

from frontends import assert_like_pytorch, converted, integer_layers, stubbed
from helpers import Lambda, export, images
from qonnx_runtime import QonnxError
from qonnx_torch import validate_parity

# Newer releases have no public names for these.
serialization, script, trace, freeze = (
    pytest.importorskip(f"torch.jit._{name}")
    for name in ("serialization", "script", "trace", "freeze")
)
pytestmark = pytest.mark.filterwarnings("ignore")
WAYS = {
    "traced": lambda model, x: trace.trace(model, x),
    "scripted": lambda model, _: script.script(model),
    "frozen": lambda model, x: freeze.freeze(trace.trace(model, x)),
}


def archived(model, x, way="traced"):
    serialization.save(WAYS[way](model.eval(), x), file := io.BytesIO())
    return serialization.load(io.BytesIO(file.getvalue()))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(tq.QuantStub(), nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2))
        self.conv, self.ops = nn.Conv2d(8, 8, 3, padding=1), FloatFunctional()
        self.tail = nn.Sequential(
            nn.Hardswish(), nn.Upsample(scale_factor=2.0), nn.AdaptiveAvgPool2d(2)
        )
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(32, 50), tq.DeQuantStub())

    def forward(self, x):
        x = self.stem(x)
        x = self.tail(self.ops.add(self.conv(x), x))
        return self.head(x.reshape(x.size(0), x.size(1) * 4))


@pytest.mark.parametrize("way", WAYS)
def test_a_converted_archive_exports_as_its_model_does(way):
    model = converted(Net(), images(16))
    archive = archived(model, images(), way)
    proto = export(archive, images()).model
    assert integer_layers(proto) == 3
    assert_like_pytorch(proto, archive, images(32), share=0.05)
    assert validate_parity(archive, proto, (images(3),)).ok


def test_a_dynamic_archive():
    model = tq.quantize_dynamic(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)))
    archive = archived(model, x := torch.randn(40, 16))
    assert_like_pytorch(export(archive, x).model, archive, x)


def test_no_remedy_counts_on_a_state_dict_that_lacks_the_weights():
    x = images()
    archive = archived(converted(stubbed(nn.Conv2d(3, 4, 3)), x), x)
    with pytest.raises(QonnxError, match="exported by itself"):
        export(Lambda(lambda m, x: m.body(x), body=archive), x)
    with pytest.raises(QonnxError, match="original checkpoint"):
        export(archived(nn.Conv2d(3, 4, 3), x, "frozen"), x)
