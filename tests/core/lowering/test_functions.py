import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from helpers import (
    assert_mostly_same_codes,
    eager,
    export,
    images,
    operators,
    optimized_operators,
    run_stock,
)
from qonnx_runtime import Session
from qonnx_torch import PACT, HardSigmoid, HardSwish


def test_they_are_named_nodes_with_standard_bodies():
    model = nn.Sequential()
    for name, layer in {"gate": HardSigmoid(), "swish": nn.Hardswish(), "clip": PACT()}.items():
        model.add_module(name, layer)
    proto = export(model, images()).model
    onnx.checker.check_model(proto, full_check=True)
    assert [(node.name, node.domain, node.op_type) for node in proto.graph.node] == [
        ("gate", "qonnx_ops", "HardSigmoid"),
        ("swish", "qonnx_ops", "HardSwish"),
        ("clip", "qonnx_ops", "PACT"),
    ]
    assert {node.domain for function in proto.functions for node in function.node} == {""}


@pytest.mark.parametrize("kind", [HardSigmoid, HardSwish])
def test_hard_activations_have_pytorchs_bits(kind):
    x = 4 * torch.randn(3, 1000)
    np.testing.assert_array_equal(run_stock(export(kind(), x).model, x)[0], eager(kind(), x))


@settings(max_examples=15)
@given(
    bits=st.integers(1, 16),
    signed=st.booleans(),
    rounding=st.sampled_from(["floor", "nearest"]),
    clip=st.sampled_from([2.3, [0.7, 1.9]]),
    low=st.sampled_from([None, -0.41, 0.2]),
)
def test_pact_has_pytorchs_codes_at_every_threshold(bits, signed, rounding, clip, low):
    layer = PACT(bits, clip, signed, rounding, low=None if signed else low)
    bottom, top = (bound.detach().expand(2) for bound in layer.bounds())
    step = (top - bottom) / (layer.levels - 1)
    x = bottom + step * torch.arange(-2, 2 * layer.levels + 2)[:, None] / 2
    x = torch.cat([x, x.nextafter(x + 1), x.nextafter(x - 1), 3 * torch.randn(99, 2), x[:1] * 1e30])
    proto = export(layer, x[:3]).model
    (actual,) = run_stock(proto, x)
    assert (np.abs(actual - eager(layer, x)) < step.numpy() / 32).all()
    session = Session(proto)
    assert list(session.kernels.values()) == ["Pact"]
    assert session.run(x.numpy())[0].tobytes() == actual.tobytes()


@pytest.mark.parametrize("signed", [False, True])
def test_a_second_floor_sees_pytorchs_last_bits(signed):
    first, second = (PACT(6, 2.3, signed, "floor") for _ in range(2))
    model, x = nn.Sequential(first, nn.MaxPool2d(2), second), images()
    assert (eager(model, x) != eager(model[:2], x)).any()
    np.testing.assert_allclose(run_stock(export(model, x).model, x)[0], eager(model, x), atol=1e-6)


class PactConv(nn.Conv2d):
    def __init__(self, *shape, **options):
        super().__init__(*shape, padding=1)
        self.rounder = PACT(clip=self.weight.abs().amax((1, 2, 3)), signed=True, axis=0, **options)

    def forward(self, x):
        return self._conv_forward(x, self.rounder(self.weight), self.bias)


@pytest.mark.parametrize("rounding", ["floor", "nearest"])
@pytest.mark.parametrize("weights", [{"bits": 4}, {"bits": 1}, {"bits": 8}], ids=str)
def test_pact_fuses_with_the_layer_before(rounding, weights):
    model = nn.Sequential(
        PACT(8, 3.0, True, rounding), PactConv(3, 16, 3, **weights), PACT(4, 1.1, False, rounding)
    )
    proto = export(model, images()).model
    assert operators(proto)["PACTNearest"] == optimized_operators(proto)["QLinearConv"] == 1
    assert_mostly_same_codes(proto, model, images(16), share=0.005)


def test_a_grid_without_zero_keeps_padded_borders_right():
    model = nn.Sequential(PACT(4, 1.91, low=-0.73), PactConv(3, 8, 3), PACT(5, 1.3, low=-0.41))
    assert_mostly_same_codes(export(model, images(2, 4)).model, model, images(64, 4), share=0.002)
