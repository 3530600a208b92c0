"""Recurrent layers from `quantize` on the `Recurrence` kernel."""

import numpy as np
import pytest
import torch
from torch import nn

from helpers import calibrated, export, needs_tuned_kernels
from qonnx_runtime import Session
from qonnx_torch import validate_parity


class Tagger(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer = kind(130, 132, 2, batch_first=True, **options)

    def forward(self, x):
        y, state = self.layer(x)
        return y, torch.cat(state) if isinstance(state, tuple) else state


@needs_tuned_kernels
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {"bidirectional": True}), (nn.GRU, {"bias": False})]
)
def test_rounded_weights_run_as_codes(kind, options):
    model, x, other = Tagger(kind, **options).eval(), torch.randn(2, 5, 130), torch.randn(5, 5, 130)
    qmodel = calibrated(model, x)
    session = Session(file := export(qmodel, x).model, same_bits=False)
    assert list(session.kernels.values()).count("Recurrence") == 2
    for ours, wanted in zip(session.run(other), qmodel(other), strict=True):
        np.testing.assert_allclose(ours, wanted.detach(), 0, 2e-6)
    validate_parity(qmodel, file, (other,), same_bits=False).assert_ok()
    assert not Session(export(model, x).model, same_bits=False).kernels
