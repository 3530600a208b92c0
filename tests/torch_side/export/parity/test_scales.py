"""Parity is not blinded by large values, and does not fail a sound file for noise or ties."""

import json
import tempfile

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, calibrated, export, rounded, run_stock
from qonnx_core.formats import external_data
from qonnx_core.formats.record import RecordedActivation, largest_unmasked
from qonnx_core.parity.compare import compare_codes
from qonnx_core.scheme.grid import Grid
from qonnx_runtime import QonnxError
from qonnx_runtime._parity import cuts
from qonnx_torch import validate_parity

ALLOWED = torch.rand(32, 24, generator=torch.Generator().manual_seed(0)) > 0.3
RARE = torch.arange(24) == 3
BESIDE_LARGE_VALUES = {
    "a mask": lambda y: y.masked_fill(~ALLOWED, -1e9),
    "the lowest float, nearly everywhere": lambda y: y.masked_fill(~RARE, torch.finfo().min),
    "an added mask, nearly everywhere": lambda y: y - 1e4 * ~RARE,
    "pixel positions": lambda y: torch.cat([y[:, :1], 4000 * ALLOWED + 77 * torch.arange(24)], 1),
    "an offset": lambda y: y + 1013,
    "a threshold after a mask": lambda y: y.masked_fill(~ALLOWED, -1e9) > 0,
}


@pytest.mark.parametrize("name", BESIDE_LARGE_VALUES)
def test_a_stale_file_fails_beside(name):
    x, finish = torch.randn(32, 8), BESIDE_LARGE_VALUES[name]
    model = Lambda(lambda m, x: finish(m.head(rounded(x, 0.03))), head=nn.Linear(8, 24))
    proto = export(model, x, dynamic_shapes={}).model
    model.head.bias.data += 0.05
    assert validate_parity(model, proto, (x,)).verdict == "fail"


def test_only_masks_are_left_out_of_a_scale():
    ordinary = np.float32([0, 1e-3, 0.5, -3])
    for mask in (-1e4, -1e9, np.finfo("f4").min, -np.inf):
        assert largest_unmasked(np.r_[ordinary, mask].astype("f4")) == 3
    assert largest_unmasked(np.float32([1, 30, 900, -20_000])) == 20_000
    assert largest_unmasked(np.float32([1e-5, 3000])) == 3000


AROUND_ZERO = {
    "the mean after a norm": lambda m, y: F.layer_norm(y, (24,)).mean(1),
    "its sign": lambda m, y: F.layer_norm(y, (24,)).sum(1).sign(),
    "a difference of equals": lambda m, y: y.softmax(1).sum(1) - 1,
    "a sigmoid's far tail": lambda m, y: (y - 16).sigmoid(),
    "a spectrum": lambda m, y: torch.view_as_real(torch.fft.rfft(y + 100)),
    "a norm over an offset": lambda m, y: F.layer_norm(y + 300, (24,)),
}


@pytest.mark.parametrize("name", AROUND_ZERO)
def test_float_noise_passes(name):
    finish = AROUND_ZERO[name]
    model = Lambda(lambda m, x: finish(m, m.head(rounded(x, 0.03))), head=nn.Linear(8, 24))
    result = export(model, x := torch.randn(32, 8), dynamic_shapes={})
    assert result.parity.ok
    assert not np.array_equal(run_stock(result.model, x)[0], model(x).detach())


def test_noise_that_changes_the_number_of_results():
    def confident_scores(m, x):
        y = rounded(x, 0.25)
        return (y / 64 + m.prior.bias).sigmoid()[y.abs() * 3 == 0.75]

    model, x = Lambda(confident_scores, prior=nn.Linear(1, 64)), torch.randn(32, 64)
    model.prior.bias.data = torch.linspace(-4.61, -4.59, 64)
    proto = export(model, x, dynamic_shapes={}).model
    assert not np.array_equal(run_stock(proto, x)[0], model(x).detach())
    model.prior.bias.data += 1e-3
    assert validate_parity(model, proto, (x,)).verdict == "fail"


def test_magnified_noise_is_not_passed_in_silence():
    x = torch.linspace(-14, 0, 64)[None]
    with pytest.warns(UserWarning, match="values differ by up to 0.0.* .float noise."):
        export(Lambda(lambda _, x: rounded(x, 0.125).sigmoid().log()), x, dynamic_shapes={})


def test_interpolation_between_large_and_tiny_values():
    x = torch.rand(2, 3, 9, 9) ** 8
    model = Lambda(lambda _, x: F.interpolate(rounded(x, 2**-7), (27, 20), mode="bicubic"))
    assert not export(model, x).parity.warnings


@pytest.mark.parametrize(
    ("share", "verdict", "is_warned"),
    [(0.01, "pass", False), (0.2, "pass", True), (0.5, "fail", False)],
)
def test_many_ties_are_never_called_a_few(share, verdict, is_warned):
    recorded = RecordedActivation.of_grid(Grid.of_scale(1, 0, 255), np.full(4000, 2.5, "f4"))
    codes = recorded.codes + (np.arange(4000) < 4000 * share)
    row = compare_codes("sum", codes, recorded, 0)
    assert (row.verdict, bool(row.warning)) == (verdict, is_warned)
    assert row.cause == ("rounding ties" if share < 0.1 else "systematic ties")


@pytest.fixture(scope="module")
def exported():
    x = torch.randn(4, 8)
    model = calibrated(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)), x)
    return model, export(model, x).model, (x,)


def for_target(proto, name):
    proto = onnx.load_model_from_string(proto.SerializeToString())
    (entry,) = proto.metadata_props
    entry.value = json.dumps(json.loads(entry.value) | {"target": name})
    return proto


def test_a_file_is_held_to_its_own_target(exported):
    model, proto, args = exported
    report = validate_parity(model, for_target(proto, "tensorrt"), args)
    assert report.headline().startswith("fail: tensorrt cannot run")
    with pytest.raises(QonnxError, match="target 'npu', which this release does not know"):
        validate_parity(model, for_target(proto, "npu"), args)


def test_a_check_that_cannot_run_gives_no_verdict(exported, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(external_data, "LARGE", 0)
        patch.setattr(tempfile, "tempdir", f"{__file__}/unwritable")
        with pytest.raises(QonnxError, match="Cannot write a temporary file"):
            validate_parity(*exported)
    monkeypatch.setattr(cuts.CutGraph, "_feeds", lambda _, inputs, codes: inputs)
    with pytest.raises(QonnxError, match=r"no verdict\. Please report"):
        validate_parity(*exported)
