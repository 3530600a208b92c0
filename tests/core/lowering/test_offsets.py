"""Grids without one zero point run in integers all the same."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import eager, export, optimized_operators, rounded, run_stock
from qonnx_runtime import Session


class Offset(nn.Module):
    def forward(self, x):
        return ((x + 0.278) / 0.11).clamp(0, 15).round() * 0.11 - 0.278


LAYERS = {
    "padded": lambda: nn.Conv2d(6, 5, 3, stride=(1, 2), padding=(2, 1), dilation=(2, 1)),
    "unpadded": lambda: nn.Conv2d(6, 5, 2),
    "linear": lambda: nn.Linear(9, 7),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_input_with_an_offset(name):
    layer = LAYERS[name]()
    layer.weight.data = rounded(layer.weight.data, 0.01)
    model, x = nn.Sequential(Offset(), layer).eval(), torch.rand(3, 6, 8, 9)
    result = export(model, x[:2])
    assert "1 of 1 run in integers" in result.summary
    np.testing.assert_allclose(run_stock(result.model, x)[0], eager(model, x), atol=1e-5)


class Asymmetric(nn.Linear):
    def forward(self, x):
        low, high = self.weight.aminmax(dim=1, keepdim=True)
        zero = (-low / (step := (high - low) / 255)).round()
        weight = (((self.weight / step).round() + zero).clamp(0, 255) - zero) * step
        return nn.functional.linear(rounded(x, 0.03), weight, self.bias)


@pytest.mark.parametrize("shape", [(4, 64), (2, 3, 64)])
def test_a_zero_point_for_each_channel(shape):
    model, x = Asymmetric(64, 20).eval(), torch.randn(shape)
    model.weight.data += torch.linspace(-0.1, 0.1, 20)[:, None]
    proto = export(model, x).model
    assert not {"Gemm", "MatMul"} & set(optimized_operators(proto))
    np.testing.assert_allclose(stock := run_stock(proto, x)[0], eager(model, x), atol=1e-4)
    np.testing.assert_array_equal(Session(proto).run(x.numpy())[0], stock)


@pytest.mark.parametrize("spread", [0, 0.3])
def test_a_negative_step_costs_no_bit(spread):
    class Lsq(nn.Conv2d):
        def forward(self, x):
            weight = (self.weight / step).clamp(-8, 7).round() * step
            return self._conv_forward(rounded(x, 0.1), weight, self.bias)

    step = 0.004 * (1 + spread * torch.rand(32, 1, 1, 1))
    step[[0, 7]] *= -1
    model, x = Lsq(32, 32, 3).eval(), torch.randn(2, 32, 5, 5)
    proto = export(model, x, pack_weights=True).model
    assert max(len(tensor.raw_data) for tensor in proto.graph.initializer) == 32 * 32 * 9 // 2
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=1e-5)
