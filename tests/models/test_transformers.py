"""What is particular to transformers. benchmarks/unseen_models.py has the pretrained ones."""

import pytest
import torch
import transformers

from helpers import calibrated, export
from qonnx_runtime import Session
from qonnx_torch import as_deployed, export_quantized, validate_parity


def test_a_decoder_leaves_its_cache_out():
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99, n_positions=64)
    model = calibrated(transformers.GPT2LMHeadModel(config), x := torch.randint(99, (2, 7)))
    result = export(model, x, dynamic_shapes=({0: "batch", 1: "length"},))
    assert "no key-value cache" in result.summary
    assert [(y.name, y.shape) for y in Session(result.model).outputs] == [
        ("logits", ("batch", "length", 99))
    ]
    assert validate_parity(model, result.model, (torch.randint(99, (3, 20)),)).ok
    with pytest.warns(UserWarning, match="last bits"):
        assert as_deployed(model, (x,))(x).past_key_values is None
    assert export_quantized(model, verbose=False).parity.ok
