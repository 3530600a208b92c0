"""What is no uniform quantizer keeps its arithmetic, or is declared, or is refused."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from helpers import Lambda, all_operators, assert_same_floats, export, integer_weights
from qonnx_runtime import QonnxError
from qonnx_torch import declare_grid, validate_parity

CODEBOOK = torch.tensor([-1.0, -0.3, 0.1, 0.9])


def dynamic(x):
    scale = x.abs().amax(1, keepdim=True) / 127
    return (x / scale).round().clamp(-127, 127) * scale


def dynamic_range(x):
    low, high = x.min(), x.max()
    return ((x - low) / (high - low) * 15).round() / 15 * (high - low) + low


def powers_of_two(x):
    return x.sign() * 2 ** x.abs().log2().round().clamp(-6, 0)


def mu_law(x):
    code = (x.sign() * (255 * x.abs().clamp(max=1)).log1p() / 5.545 * 7).round().clamp(-7, 7) / 7
    return code.sign() * (code.abs() * 5.545).expm1() / 255


def two_slopes(x):
    x = x.clamp(-3, 3)
    return torch.where(x.abs() < 1, (x * 8).round() / 8, (x * 2).round() / 2)


KEPT = {
    "dynamic": (dynamic, "computed from its input"),
    "dynamic_range": (dynamic_range, "computed from its input"),
    "powers_of_two": (powers_of_two, "not evenly spaced"),
    "mu_law": (mu_law, "not evenly spaced"),
    "two_slopes": (two_slopes, "not evenly spaced"),
    "comparisons": (lambda x: (x > 0) * 0.1 + (x > 1) * 0.7 + (x > 2) * 0.25, "not evenly spaced"),
    "codebook": (lambda x: CODEBOOK[(x[..., None] - CODEBOOK).abs().argmin(-1)], "in a table"),
    "unbounded": (lambda x: (x * 4).round() / 4, "no bounds"),
    "one_bound": (lambda x: (x.relu() * 4).round() / 4, "no bounds"),
    "17_bits": (lambda x: (x * 2**14).round().clamp(0, 2**16) / 2**14, "65,536 levels"),
    "wraps": (lambda x: (x * 8).round().to(torch.int8).float(), "Clamp"),
}


@pytest.mark.parametrize("name", KEPT)
def test_it_keeps_its_arithmetic_and_says_why(name):
    function, reason = KEPT[name]
    model, x = nn.Sequential(nn.Identity(), Lambda(lambda m, x: function(x))), torch.randn(2, 40)
    result = export(model, x)
    (row,) = (line for line in result.summary.splitlines() if line.startswith("  in float"))
    assert "1 (test_fallback.py:" in row
    assert reason in row
    assert not all_operators(result.model)["QuantizeLinear"]
    assert_same_floats(result.model, model, torch.randn(5, 40))


def test_strict_makes_that_an_error(tmp_path):
    model = nn.Sequential(Lambda(lambda m, x: dynamic(x)))
    with pytest.raises(QonnxError, match=r"0 \(test_fallback.py:\d+\): its scale"):
        export(model, torch.randn(2, 4), f=tmp_path / "m.onnx", strict=True)
    assert not list(tmp_path.iterdir())


def test_a_static_quantizer_after_a_hand_made_norm_is_recognized():
    def forward(m, x):
        x = (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)
        return (x * 8).round().clamp(-16, 15) / 8

    assert "32 levels" in export(Lambda(forward), torch.randn(2, 9), strict=True).summary


def test_stochastic_rounding_is_refused_even_if_the_example_hides_it():
    model = Lambda(lambda m, x: (x + torch.rand_like(x)).floor().clamp(0, 15))
    with pytest.raises(QonnxError, match=r"random numbers .* test_fallback.py:\d+"):
        export(model, torch.zeros(2, 4))


class InNumpy(nn.Module):
    def __init__(self, scale=0.1):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale))

    def forward(self, x):
        scale = self.scale.detach().numpy()
        return torch.from_numpy(np.floor(x.detach().numpy() * (1 / scale)).clip(-8, 7) * scale)


@torch.library.custom_op("tests::compiled_quantizer", mutates_args=())
def compiled_quantizer(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy((x.detach().numpy() * 4).round().clip(0, 15) / 4)


compiled_quantizer.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("opaque", "grid"),
    [
        (InNumpy(), {"scale": 0.1, "qmin": -8, "qmax": 7, "rounding": "floor"}),
        (Lambda(lambda m, x: compiled_quantizer(x)), {"scale": 0.25, "qmin": 0, "qmax": 15}),
    ],
    ids=["numpy", "compiled"],
)
def test_an_opaque_quantizer_exports_once_it_is_declared(opaque, grid):
    model, x = nn.Sequential(nn.Linear(4, 4), opaque), torch.randn(2, 4)
    with pytest.raises(QonnxError, match=r"'1'.*test_fallback.py:\d+.*declare_grid"):
        export(model, x)
    declare_grid(opaque, **grid)
    result = export(model, x, strict=True)
    assert "1 (declared)" in result.summary
    assert all_operators(result.model)["QuantizeLinear"] == 1
    assert_same_floats(result.model, model, torch.randn(20, 4))
    assert validate_parity(model, result.model, (x,)).ok


def test_a_declared_scale_follows_training_and_a_declared_weight_becomes_integers():
    opaque = InNumpy([0.1, 0.2, 0.3, 0.4])
    declare_grid(opaque, scale=opaque.scale, qmin=-8, qmax=7, rounding="floor")
    torch.save(opaque, io.BytesIO())
    model = copy.deepcopy(
        Lambda(lambda m, x: m.snap(x) @ m.snap(m.weight), snap=opaque, weight=torch.randn(4, 4))
    )
    model.snap.scale.data *= 0.7
    proto = export(model, torch.randn(2, 4), strict=True).model
    assert len(integer_weights(proto)) == 1
    assert_same_floats(proto, model, torch.randn(20, 4))


@pytest.mark.parametrize(
    "mistake",
    [{"scale": 0.101}, {"qmax": 8}, {"rounding": "half_even"}, {"scale": torch.ones(3)}],
    ids=str,
)
def test_a_wrong_declaration_is_refused_whatever_the_example(mistake):
    grid = {"scale": 0.1, "qmin": -8, "qmax": 7, "rounding": "floor"} | mistake
    with pytest.raises(QonnxError, match=r"Correct .*declare_grid"):
        export(declare_grid(InNumpy(), **grid), torch.zeros(2, 4))


@pytest.mark.parametrize(
    "mistake",
    [{"scale": 0}, {"offset": float("nan")}, {"qmax": -8}, {"rounding": "up"}, {"scale": "1"}],
    ids=str,
)
def test_bad_arguments(mistake):
    with pytest.raises(QonnxError, match=f"Expected {next(iter(mistake))}"):
        declare_grid(InNumpy(), **{"scale": 0.1, "qmin": -8, "qmax": 7} | mistake)
