"""What is particular to transformers. The benchmarks have the pretrained ones."""

import numpy as np
import pytest
import torch
import transformers

from helpers import calibrated, export, needs_tuned_kernels, relative_error
from qonnx_runtime import Session
from qonnx_runtime._cli.main import main
from qonnx_torch import Rule, as_deployed, export_quantized, quantize, validate_parity
from stock_comparison import compared
from tiny_transformers import mistral, tokenized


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


@needs_tuned_kernels
def test_a_decoder_with_other_bits(tmp_path, monkeypatch):
    """Its attention has 8-bit codes around it, and the rest has weights in groups."""
    monkeypatch.chdir(tmp_path)
    grouped, prompt = (
        Rule(group_size=16, weight_bits=4, mode="weight_only"),
        tokenized(2, 9, "left"),
    )
    rules = {"*.mlp.*": grouped, "lm_head": grouped}
    model = quantize(mistral(), [prompt], rules=rules, min_sqnr=0, verbose=False)
    files = {"f": "model.onnx", "reference": "reference.npz"}
    proto = export_quantized(model, kwargs=prompt, use_cache=True, verbose=False, **files).model
    past = np.random.default_rng(0).standard_normal((2, 2, 2, 5, 8), np.float32)
    calls = [[np.full((2, n), 7), np.ones((2, 5 + n), np.int64), *past] for n in (1, 6)]
    kernels = compared(proto, calls)
    assert (kernels["Linear"], kernels["Rotary"]) == (2, 2)
    kernels = compared(proto, calls, same_bits=False)
    assert (kernels["Attention"], kernels["GroupedLinear"]) == (1, 3)
    assert kernels["Normalize"] + kernels["NormalizeToCodes"] == 3
    assert validate_parity(model, proto, kwargs=tokenized(3, 12, "left"), same_bits=False).ok
    np.savez("step.npz", *calls[0])
    for command in (
        "verify model.onnx reference.npz",
        "compile model.onnx compiled.onnx --inputs step.npz",
        "bench model.onnx --seconds 0.01 --inputs step.npz",
    ):
        assert main([*command.split(), "--no-same-bits"]) == 0
    assert b"Attention" in (tmp_path / "compiled.onnx").read_bytes()


@pytest.mark.slow
def test_wav2vec2_takes_any_length():
    config = transformers.Wav2Vec2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8,
        conv_dim=(4, 4), conv_kernel=(10, 3), conv_stride=(5, 2),
        num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2,
    )  # fmt: skip
    model = calibrated(transformers.Wav2Vec2ForCTC(config), torch.randn(2, 400))
    result = export(model, torch.randn(1, 100), dynamic_shapes=({0: "batch", 1: "samples"},))
    assert "raises an error" not in result.summary
    session = Session(result.model)
    for x in (torch.randn(1, 20), torch.randn(3, 177), torch.randn(2, 1000)):
        assert relative_error(torch.from_numpy(session.run(x.numpy())[0]), model(x).logits) < 0.05
