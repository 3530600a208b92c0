"""What an export tells the user, as it goes and at the end."""

import pytest
import torch
from torch import nn

from helpers import Lambda, calibrated, export, images, rounded
from qonnx_torch import export_quantized


def test_each_layer_in_float_is_named_with_its_reason():
    def forward(m, x):
        codes = rounded(x, 0.05)
        whole = rounded(m.whole(codes), 0.05)
        return whole, m.float_weight(codes), m.float_input(x), x @ x

    def quantized_conv():
        weight = torch.randn(2, 3, 1, 1)
        return Lambda(lambda m, x: torch.conv2d(x, rounded(weight, 0.1, -63, 63)))

    layers = {"whole": quantized_conv(), "float_input": quantized_conv()}
    summary = export(Lambda(forward, float_weight=nn.Conv2d(3, 2, 1), **layers), images()).summary
    rows = [line.split(None, 2)[2] for line in summary.splitlines() if "not int8" in line]
    assert "1 of 4 run in integers" in summary
    assert [row.split(": ")[0].split(".")[0] for row in rows] == [
        "float_weight",
        "float_input",
        "MatMul",
    ]
    assert "its weight is float" in rows[0]
    assert "its input is float" in rows[1]
    assert "two activations" in rows[2]


@pytest.mark.parametrize("verbose", [True, False])
def test_a_deep_model_shows_its_stages(verbose, capsys):
    model = calibrated(
        nn.Sequential(nn.Linear(4, 4), *(nn.Identity() for _ in range(30))), torch.randn(8, 4)
    )
    export_quantized(model, (torch.randn(2, 4),), verbose=verbose, dynamo=True, export_params=True)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 7 * verbose
    assert not verbose or "capturing" in lines[0]


@pytest.mark.parametrize("option", ["dynamo", "export_params"])
def test_only_pytorchs_default_is_taken(option):
    with pytest.raises(TypeError, match=f"only {option}=True"):
        export(nn.ReLU(), images(), **{option: False})
