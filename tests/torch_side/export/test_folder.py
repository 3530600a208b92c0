"""`export_pretrained`. The libraries themselves run in tests/libraries/check_serving.py."""

import json

import numpy as np
import pytest
import torch

from qonnx_runtime import Decoder, QonnxError, Session
from qonnx_torch import export_pretrained, quantize, validate_parity
from tiny_transformers import gpt2, llama, prompts, tokenized, whisper


def test_a_decoder(tmp_path):
    qmodel, prompt = quantize(llama(), prompts(), verbose=False), tokenized(2, 6, "left")
    result = export_pretrained(qmodel, folder := tmp_path / "new" / "folder", verbose=False)
    assert result.path == folder / "onnx" / "model.onnx"
    names = [info.name for info in Session(result.path).inputs]
    assert names[:3] == ["input_ids", "attention_mask", "position_ids"]
    sizes = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    assert (sizes["num_key_value_heads"], sizes["head_size"], sizes["num_hidden_layers"]) == (
        2,
        8,
        2,
    )
    assert validate_parity(qmodel, result.path, kwargs=prompt).ok
    decoder = Decoder(result.path)
    first = decoder.step(decoder.new_cache(), **prompt).argmax(-1)
    np.testing.assert_array_equal(first, qmodel.generate(**prompt, max_new_tokens=1)[:, -1:])


def test_an_encoder_decoder(tmp_path):
    batch = {"input_features": torch.randn(2, 8, 24), "decoder_input_ids": torch.ones(2, 3).long()}
    qmodel = quantize(
        whisper(),
        [batch],
        rules={torch.nn.Linear: "blockwise", torch.nn.Conv1d: "float"},
        verbose=False,
    )
    result = export_pretrained(qmodel, tmp_path, verbose=False)
    (states,), merged = (
        Session(result.encoder.path).run(batch["input_features"]),
        Session(result.path),
    )
    empty = {x.name: np.zeros((2, 2, 0, 16), "f") for x in merged.inputs if "past_" in x.name}
    given = {"encoder_hidden_states": states, "use_cache_branch": np.array([False])}
    logits = merged.run(empty | given, input_ids=batch["decoder_input_ids"])[0]
    np.testing.assert_allclose(logits, qmodel(**batch).logits.detach(), atol=1e-3)


def test_the_float_models_own_folder_is_refused(tmp_path):
    gpt2().save_pretrained(tmp_path)
    before, model = (tmp_path / "config.json").read_bytes(), type(gpt2()).from_pretrained(tmp_path)
    with pytest.raises(QonnxError, match="would replace one of the inputs"):
        export_pretrained(quantize(model, prompts(), min_sqnr=0, verbose=False), tmp_path)
    assert (tmp_path / "config.json").read_bytes() == before


def test_a_model_that_does_not_generate_is_refused(tmp_path):
    with pytest.raises(QonnxError, match="use export_quantized"):
        export_pretrained(torch.nn.Linear(2, 2), tmp_path / "folder")
    assert not list(tmp_path.iterdir())
