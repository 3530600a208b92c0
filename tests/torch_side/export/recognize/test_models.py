"""Recognized quantizers beside layers, and the ways in which they get attached to a model."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from helpers import (
    Lambda,
    all_operators,
    assert_mostly_same_codes,
    batch_norm,
    eager,
    export,
    images,
    integer_weights,
    optimized_operators,
    run_stock,
    with_constant,
)
from qonnx_torch import validate_parity

ROUNDINGS = {
    "half_even": torch.round,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "half_up": lambda t: (t + 0.5).floor(),
    "half_away": lambda t: t.sign() * (t.abs() + 0.5).floor(),
}


class Snap(nn.Module):
    def __init__(self, scale, low, high, rounding="half_even"):
        super().__init__()
        self.scale, self.bounds, self.rounding = scale, (low, high), rounding

    def forward(self, x):
        y = ROUNDINGS[self.rounding](x / self.scale).clamp(*self.bounds) * self.scale
        return x + (y - x).detach()


def snapped(layer, scale=0.013):
    return parametrize.register_parametrization(layer, "weight", Snap(scale, -15, 15))


def small_net(rounding="half_even"):
    last = Snap(0.07, -20, 43, rounding)
    return nn.Sequential(
        Snap(0.05, -60, 60), snapped(nn.Conv2d(3, 8, 3)), batch_norm(8), last
    ).eval()


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_rounding_fuses_and_the_summary_says_what_it_costs(rounding):
    model = small_net(rounding)
    result = export(model, images(), strict=True)
    assert optimized_operators(result.model)["QLinearConv"] == 1
    assert "differ from PyTorch's by one step" in result.summary
    assert_mostly_same_codes(result.model, model, images(16), share=0.005)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_ties_of_fixed_point_sums_go_the_models_way(rounding):
    conv = snapped(nn.Conv2d(3, 8, 3, bias=False), 1 / 16)
    model = nn.Sequential(Snap(1 / 4, -8, 7), conv, Snap(1 / 16, -32, 31, rounding))
    proto, x = export(model, images()).model, images(16)
    # No one bias sends ties up above zero, and down below.
    assert optimized_operators(proto)["QLinearConv"] == (rounding != "half_away")
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(model, x), atol=1e-6)


def test_exact_fuses_nothing():
    model, x = small_net("floor"), images(16)
    result = export(model, x, exact=True)
    assert not any(name.startswith("QLinear") for name in optimized_operators(result.model))
    assert "one step" not in result.summary
    assert len(integer_weights(result.model)) == 1
    assert validate_parity(model, result.model, (images(),)).ok


def test_binary_layers_run_in_integers():
    def binary(x):
        return torch.where(x >= 0, 1.0, -1.0)

    def forward(m, x):
        weight = binary(m.weight) * m.weight.abs().mean((1, 2, 3), keepdim=True)
        return binary(m.norm(F.conv2d(binary(x), weight, padding=1)))

    model = Lambda(forward, weight=torch.randn(8, 3, 3, 3), norm=batch_norm(8)).eval()
    proto, x = export(model, images(), strict=True).model, images(16)
    assert optimized_operators(proto)["QLinearConv"] == 1
    assert np.mean(run_stock(proto, x)[0] != eager(model, x)) < 0.001


def test_two_quantizers_in_a_row_keep_the_layer_fused():
    model = nn.Sequential(*small_net(), Snap(0.11, -7, 7)).eval()
    proto = export(model, images(), strict=True).model
    assert all_operators(proto)["QuantizeLinear"] == 3
    assert optimized_operators(proto)["QLinearConv"] == 1
    assert_mostly_same_codes(proto, model, images(16), share=0.005)


def test_no_quantizer_is_added_before_a_residual_add():
    model = Lambda(
        lambda m, x: m.last(m.conv(x := m.first(x)) + x),
        first=Snap(0.05, -60, 60),
        conv=nn.Sequential(snapped(nn.Conv2d(3, 3, 3, padding=1)), batch_norm(3)).eval(),
        last=Snap(0.07, 0, 15),
    )
    proto = export(model, images()).model
    kernels = optimized_operators(proto)
    assert (kernels["QuantizeLinear"], kernels["ConvInteger"]) == (2, 1)
    assert len(integer_weights(proto)) == 1
    assert_mostly_same_codes(proto, model, images(16), share=0.001)


def test_hooks():
    conv = nn.Conv2d(3, 8, 3)
    conv.register_forward_pre_hook(lambda m, args: Snap(0.05, -60, 60)(args[0]))
    conv.register_forward_pre_hook(
        lambda m, _: setattr(m.weight, "data", Snap(0.01, -7, 7)(m.weight))
    )
    conv.register_forward_hook(lambda m, args, y: Snap(0.03, 0, 15)(y))
    proto = export(nn.Sequential(conv), images(), strict=True).model
    assert optimized_operators(proto)["QLinearConv"] == 1
    assert_mostly_same_codes(proto, conv, images(16), share=0.005)


def test_code_that_no_function_mode_sees():
    """Compiled code that calls PyTorch's operators looks the same."""

    def forward(m, x):
        with torch._C.DisableTorchFunction():
            if m.enabled[0].item():
                x, weight = Snap(m.scale / 2, -60, 60)(x), Snap(m.scale / 9, -7, 7)(m.weight)
            return F.linear(x, weight)

    model = Lambda(
        forward, enabled=torch.ones(1), scale=torch.tensor(0.1), weight=torch.randn(2, 3) / 20
    )
    result = export(model, torch.randn(2, 3), strict=True)
    assert "1 weights, 1 activations" in result.summary
    assert_mostly_same_codes(result.model, model, torch.randn(50, 3), share=0)


def compiled_in_place(model):
    model.compile()
    return model


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("inside", [False, True], ids=["root", "inside"])
@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, nn.parallel.DistributedDataParallel, torch.compile, compiled_in_place]
)
def test_wrappers(wrap, inside):
    model, plain = small_net(), small_net()
    plain.load_state_dict(model.state_dict())
    wrapped = nn.Sequential(wrap(model)) if inside else wrap(model)
    proto = export(wrapped, images(), strict=True).model
    assert optimized_operators(proto)["QLinearConv"] == 1
    assert_mostly_same_codes(proto, plain, images(16), share=0.005)


def test_parity_fails_once_the_model_or_the_file_has_changed():
    model, x = small_net(), images()
    proto = export(model, x).model
    assert validate_parity(model, proto, (x,)).ok
    assert not validate_parity(model, with_constant(proto, "3.step", lambda s: s * 1.02), (x,)).ok
    model[3].rounding = "floor"
    assert [row.name for row in validate_parity(model, proto, (x,)).layers if not row.ok] == ["3"]
