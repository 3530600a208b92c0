"""`quantize(model)` rounds the weights, and lets layers round their inputs as they run."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from helpers import eager, export, optimized_operators, relative_error, run_stock
from qonnx_runtime import QonnxError
from qonnx_torch import load_quantized, quantize


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv1d(4, 64, 3), nn.Conv1d(64, 64, 3, groups=64)
        self.attention, self.lstm = nn.MultiheadAttention(64, 4), nn.LSTM(64, 64)
        self.head, self.unused = nn.Linear(64, 10), nn.Linear(3, 3)

    def forward(self, x):
        y = self.depthwise(self.stem(x).relu()).permute(2, 0, 1)
        return self.head(self.lstm(y + self.attention(y, y, y)[0])[0])


def test_it_is_close_to_float_and_exports_to_integers(capsys):
    model, x = Mixed().eval(), 30 * torch.randn(3, 4, 20)
    qmodel = quantize(model)
    assert "not measured" in capsys.readouterr().out
    assert 1e-4 < relative_error(qmodel(x), model(x)) < 0.1
    proto = export(qmodel, x).model
    assert optimized_operators(proto)["ConvInteger"] == 1
    np.testing.assert_allclose(run_stock(proto, x)[0], eager(qmodel, x), atol=0.03)
    assert torch.equal(load_quantized(Mixed().eval(), qmodel.state_dict())(x), qmodel(x))


def test_a_decoder_keeps_its_tie():
    config = transformers.GPT2Config(vocab_size=400, n_embd=48, n_layer=1, n_head=2, n_positions=16)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(400, (2, 9))
    qmodel = quantize(model, verbose=False)
    assert 1e-4 < relative_error(qmodel(ids).logits, model(ids).logits) < 0.05
    result = export(qmodel, ids)
    assert "5 of 7 run in integers" in result.summary
    assert (
        sum(400 in tensor.dims and 48 in tensor.dims for tensor in result.model.graph.initializer)
        == 1
    )


def test_a_budget_needs_data():
    with pytest.raises(QonnxError, match="budget needs calibration data"):
        quantize(Mixed(), min_sqnr=20)
