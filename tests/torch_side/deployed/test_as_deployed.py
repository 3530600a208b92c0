import dataclasses

import numpy as np
import onnxruntime
import pytest
import torch
import torch.ao.quantization as tq
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, SmallResNet, calibrated, export, images, run_stock
from qonnx_models.adain import Generator
from qonnx_models.research_pact import with_floor_pact
from qonnx_runtime import QonnxError
from qonnx_torch import as_deployed


def joined():
    def run(m, x):
        y = torch.cat([m.a(x), F.leaky_relu(m.b(x), 0.13)], 1)
        return m.c(F.interpolate(y, scale_factor=2))

    return Lambda(run, a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(3, 4, 3), c=nn.Conv2d(8, 4, 3, 2, 1))


EXACT = {
    "residual": lambda: calibrated(SmallResNet(), images(16)),
    "2 bits": lambda: calibrated(SmallResNet(), images(16), weight_bits=2, activation_bits=2),
    "concatenation": lambda: calibrated(joined(), images(16)),
    "sequences": lambda: calibrated(nn.Sequential(nn.Linear(12, 40, False)), images(16)),
    "floor-PACT": lambda: with_floor_pact(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))
    ),
    "dynamic": lambda: tq.quantize_dynamic(nn.Sequential(nn.Linear(12, 40, False))),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_same_bits_as_a_plain_session(name, monkeypatch):
    model, example, x = EXACT[name](), images(2), images(64)
    deployed, (expected,) = (
        as_deployed(model, (example,)),
        run_stock(export(model, example).model, x),
    )
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", None)
    assert deployed.inexact == ()
    np.testing.assert_array_equal(deployed(x), expected)


def test_inexact_operators_are_named():
    x = torch.randn(32, 16)
    model = calibrated(Generator(), x)
    with pytest.warns(UserWarning, match="InstanceNormalization"):
        deployed = as_deployed(model, (x,))
    assert "Sigmoid" in deployed.inexact
    assert (
        np.mean(np.abs(deployed(x).numpy() - run_stock(export(model, x).model, x)[0]) > 1e-5) < 0.05
    )


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extras: dict


class Structured(nn.Linear):
    def forward(self, x, gain):
        y = super().forward(x)
        return Result(y * gain, {"pair": (y, -y)})


def test_it_is_called_as_the_model_is():
    x, gain = torch.randn(4, 8), torch.rand(4, 1)
    model = calibrated(Structured(8, 3), x, gain)
    deployed = as_deployed(model, (x, gain))
    result, expected = deployed(gain=gain, x=x), model(x, gain)
    torch.testing.assert_close(vars(result), vars(expected))
    with pytest.raises(QonnxError, match="types and ranks"):
        deployed(x.double(), gain)
