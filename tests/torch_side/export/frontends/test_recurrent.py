"""Recurrent layers at any length, and packed sequences, against eager PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from helpers import Lambda, assert_same_floats, calibrated, eager, export, operators, run_stock
from qonnx_runtime import Session

pytestmark = pytest.mark.filterwarnings("ignore:The model has no quantizer")

BOTH = {"num_layers": 2, "bidirectional": True, "batch_first": True}


def joined(outputs, last):
    states = last if isinstance(last, tuple) else (last,)
    return torch.cat([y.flatten() for y in (outputs, *states)])


def padded(m, x):
    return joined(*m.rnn(x))


def packed(m, x, lengths):
    outputs, last = m.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    return joined(pad_packed_sequence(outputs, True, padding_value=-1.0)[0], last)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, BOTH), (nn.GRU, {"bias": False}), (nn.RNN, {"nonlinearity": "relu", **BOTH})],
)
def test_a_float_layer_takes_any_length(kind, options):
    model = Lambda(padded, rnn=kind(4, 6, **options))
    result = export(model, torch.randn(2, 5, 4), dynamic_shapes=({0: "a", 1: "b"},))
    assert operators(result.model)[kind.__name__] == options.get("num_layers", 1)
    for sizes in ((1, 1), (3, 40)):
        assert_same_floats(result.model, model, torch.randn(*sizes, 4))


def test_a_quantized_tagger_takes_any_length():
    model = Lambda(lambda m, x: m.head(m.rnn(x)[0]), rnn=nn.GRU(4, 6), head=nn.Linear(6, 3))
    model = calibrated(model, torch.randn(9, 4, 4))
    result = export(model, torch.randn(5, 2, 4), dynamic_shapes=({0: "length", 1: "batch"},))
    x = torch.randn(30, 1, 4)
    np.testing.assert_allclose(run_stock(result.model, x)[0], eager(model, x), atol=0.02)


@pytest.mark.slow
def test_an_lstm_with_projections_keeps_its_length():
    model = Lambda(packed, rnn=nn.LSTM(4, 6, proj_size=3, bidirectional=True))
    result = export(model, torch.randn(2, 3, 4), torch.tensor([3, 2]), dynamic_shapes={})
    assert_same_floats(result.model, model, torch.randn(2, 3, 4), torch.tensor([1, 2]))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_quantized"), [(nn.GRU, False), (nn.LSTM, True)])
def test_a_packed_sequence_takes_any_lengths(kind, is_quantized):
    model = Lambda(packed, rnn=kind(4, 6, **BOTH)).eval()
    model = quantize_dynamic(model, {kind}) if is_quantized else model
    axes = {0: "batch", 1: "length"}, {0: "batch"}
    result = export(model, torch.randn(2, 5, 4), torch.tensor([3, 5]), dynamic_shapes=axes)
    assert Session(result.model).inputs[0].shape == ("batch", "length", 4)
    assert "raises an error" not in result.summary
    for length, lengths in ((7, [2, 6, 1, 6]), (1, [1])):
        inputs = torch.randn(len(lengths), length, 4), torch.tensor(lengths)
        errors = np.abs(run_stock(result.model, *inputs)[0] - eager(model, *inputs))
        # One code that rounds otherwise moves the rest of its row a little.
        assert np.median(errors) < 1e-6
        assert errors.max() < (0.01 if is_quantized else 1e-5)
