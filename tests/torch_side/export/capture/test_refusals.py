"""What cannot be exported gets one short error, with the cause and a remedy that works."""

import io

import numpy as np
import pytest
import torch
from torch import nn

from frontends import converted, stubbed
from helpers import Lambda, assert_mostly_same_codes, calibrated, eager, export, images, run_stock
from qonnx_runtime import QonnxError


def refusal(model, *args, capfd):
    with pytest.raises(QonnxError) as error:
        export(model, *args)
    assert len(str(error.value)) < 700
    assert len("".join(capfd.readouterr()).splitlines()) < 5
    return str(error.value)


def test_a_branch_on_values_prints_no_graph(capfd):
    model = Lambda(lambda _, x: x if x.sum() > 0 else -x)
    assert "test_refusals.py" in refusal(model, images(), capfd=capfd)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this PyTorch writes no archives")
def test_a_torchscript_archive(capfd):
    torch.jit.save(torch.jit.script(nn.Conv2d(3, 4, 3)), file := io.BytesIO())
    archive = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "load the archive's state_dict()" in refusal(archive, images(), capfd=capfd)
    (model := nn.Conv2d(3, 4, 3)).load_state_dict(archive.state_dict())
    proto = export(model, x := images()).model
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(archive, x), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_converted_layers_weight(capfd):
    def build():
        return Lambda(
            lambda m, x: m.body(x) * m.body[1].weight.abs().max(), body=stubbed(nn.Conv2d(3, 4, 3))
        )

    model = build()
    model.body = converted(model.body, images())
    message = refusal(model, images(), capfd=capfd)
    assert "`weight` and `bias` are methods" in message
    assert "test_refusals.py" in message
    model = calibrated(build(), images())
    assert_mostly_same_codes(export(model, images()).model, model, images())


@pytest.mark.filterwarnings("ignore")
def test_istft(capfd):
    def spectrum(x):
        return torch.stft(x, 16, window=torch.hann_window(16), return_complex=True) * 2

    model = Lambda(lambda _, x: torch.istft(spectrum(x), 16, window=torch.hann_window(16)))
    message = refusal(model, x := torch.randn(2, 64), capfd=capfd)
    assert "test_refusals.py" in message
    assert "view_as_real" in message
    model = Lambda(lambda _, x: torch.view_as_real(spectrum(x)))
    np.testing.assert_allclose(run_stock(export(model, x).model, x)[0], eager(model, x), atol=1e-4)
