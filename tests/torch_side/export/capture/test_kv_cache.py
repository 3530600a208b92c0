"""One file for the prompt and each step. The reference is transformers' own `generate`."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from helpers import Lambda, calibrated, export, relative_error
from qonnx_models.generate import as_past, greedy
from qonnx_runtime import QonnxError, Session
from qonnx_runtime._cli.main import main
from qonnx_torch import Rule, export_quantized, quantize, validate_parity
from tiny_transformers import gpt2, mistral, t5, tokenized

STEPS = 6


def weights_only(model, batch):
    """No activation is rounded, so the file has to pick the very same tokens."""
    return quantize(model, [batch], rules={"*": Rule(mode="weight_only")}, verbose=False)


def assert_generates_alike(model, prompt, tokens):
    expected = model.generate(**prompt, max_new_tokens=STEPS, do_sample=False)[:, -STEPS:]
    np.testing.assert_array_equal(np.stack([next(tokens) for _ in range(STEPS)], 1), expected)


def empty_past(session, rows):
    cached = (x for x in session.inputs if "past" in x.shape)
    return {x.name: np.zeros((rows, x.shape[1], 0, x.shape[3]), np.float32) for x in cached}


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(0)
    model = weights_only(mistral(), tokenized(2, 7))
    return model, export_quantized(model, use_cache=True, verbose=False).model


def test_names_and_axes(decoder):
    session = Session(decoder[1])
    assert [(x.name, x.shape) for x in session.inputs] == [
        ("input_ids", ("batch_size", "sequence")),
        ("attention_mask", ("batch_size", "total")),
        ("past_key_values.0.key", ("batch_size", 2, "past", 8)),
        ("past_key_values.0.value", ("batch_size", 2, "past", 8)),
    ]
    assert [y.name for y in session.outputs] == ["logits", "present.0.key", "present.0.value"]


@pytest.mark.parametrize(("rows", "length", "pad"), [(3, 9, "left"), (1, 1, None)])
def test_it_generates_as_pytorch_does(decoder, rows, length, pad):
    (model, proto), prompt = decoder, tokenized(rows, length, pad)
    ids, mask = prompt.input_ids.numpy(), prompt.attention_mask.numpy()
    assert_generates_alike(model, prompt, greedy(Session(proto), ids, attention_mask=mask))


def test_the_cache_goes_back_in_without_a_copy(decoder, monkeypatch):
    session, fed, run = Session(decoder[1]), {}, ort.InferenceSession.run
    _, *present = session.run(tokenized(1, 3), **empty_past(session, 1))
    assert not any(x.flags.owndata for x in present)
    monkeypatch.setattr(
        ort.InferenceSession, "run", lambda *call: fed.update(call[2]) or run(*call)
    )
    past = as_past(session, present)
    session.run(past, input_ids=[[5]], attention_mask=[[1] * 4])
    assert all(fed[name] is x for name, x in past.items())


def test_attention_reads_the_cache_where_it_lies(decoder, tmp_path):
    """Neither transposed, nor repeated for each group of queries."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(decoder[1].SerializeToString(), options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node

    def readers(prefix):
        return {n.op_type for n in nodes if any(x.startswith(prefix) for x in n.input)} - {"Shape"}

    assert readers("past_key_values.") == {"Concat"}
    assert readers("present.") == {"FusedMatMul", "MatMul"}


def test_a_mask_of_the_wrong_length_is_an_error(decoder):
    session = Session(decoder[1])
    for length in (2, 4):
        with pytest.raises(QonnxError, match="this file needs"):
            session.run(empty_past(session, 1), input_ids=[[5] * 3], attention_mask=[[1] * length])


def test_the_command_makes_up_a_mask_that_fits(decoder, tmp_path):
    onnx.save(decoder[1], path := str(tmp_path / "model.onnx"))
    assert main(["compile", path, str(tmp_path / "compiled.onnx")]) == 0
    assert main(["bench", path, "--shape=past=9", "--shape=sequence=1", "--seconds=0.01"]) == 0


def test_padding_on_the_left_without_a_cache():
    """Such a query sees no key."""
    model = weights_only(gpt2(), prompt := tokenized(2, 6, "left"))
    result = export_quantized(model, kwargs=prompt, dynamic_shapes={}, verbose=False)
    logits = torch.from_numpy(Session(result.model).run(prompt)[0])
    assert relative_error(logits, model(**prompt).logits) < 1e-5


def test_a_cache_among_the_inputs_and_parity_at_8_bits():
    prompt = tokenized(2, 6, "left")
    model = quantize(gpt2(), [prompt], min_sqnr=0, verbose=False)
    with torch.no_grad():
        cache = model(**prompt).past_key_values
    mask = F.pad(prompt.attention_mask, (0, 1), value=1)
    step = {"input_ids": prompt.input_ids[:, -1:], "attention_mask": mask, "past_key_values": cache}
    result = export_quantized(model, kwargs=step, verbose=False)
    assert cache.get_seq_length() == 6
    assert "5 of 7 run in integers" in result.summary  # All but attention's two products.
    assert validate_parity(model, result.model, batches=[tokenized(3, 11, "left"), step]).ok


@pytest.mark.slow
def test_an_encoder_decoder(tmp_path):
    batch = tokenized(2, 7)
    model = weights_only(t5(), {**batch, "labels": batch.input_ids[:, :3].clone()})
    result = export_quantized(model, f=tmp_path / "t5.onnx", use_cache=True, verbose=False)
    assert result.encoder.path == tmp_path / "t5.encoder.onnx"
    encoder, session = Session(result.encoder.path), Session(result.path)
    assert [y.name for y in encoder.outputs] == ["present.0.encoder.key", "present.0.encoder.value"]
    prompt, start = tokenized(3, 10, "right"), np.zeros((3, 1), np.int64)
    given = as_past(encoder, encoder.run(prompt)) | {
        "encoder_attention_mask": prompt.attention_mask
    }
    assert_generates_alike(model, prompt, greedy(session, start, **given))
    text = torch.randint(64, (3, 4))
    logits = session.run(given | empty_past(session, 3), input_ids=text)[0]
    expected = model(**prompt, decoder_input_ids=text).logits
    assert relative_error(torch.from_numpy(logits), expected) < 1e-5


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(9, 8), nn.Linear(8, 24), nn.Linear(8, 9)

    def forward(self, tokens, cache=None):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        if cache:
            k, v = torch.cat([cache[0][0], k], 1), torch.cat([cache[0][1], v], 1)
        places = torch.arange(k.shape[1])
        is_later = places > places[-q.shape[1] :, None]
        return self.head((q @ k.mT).masked_fill(is_later, -1e9).softmax(-1) @ v), [(k, v)]


def test_a_hand_written_decoder():
    model = weights_only(HandWritten().eval(), x := torch.randint(9, (2, 6)))
    session = Session(export(model, x, use_cache=True).model)
    nothing = np.zeros((2, 0, 8), np.float32)
    _, *present = session.run(x[:, :5], nothing, nothing)
    logits = torch.from_numpy(session.run(x[:, 5:], *present)[0])
    assert relative_error(logits, model(x)[0][:, 5:]) < 1e-5


def test_a_mask_as_long_as_two_other_axes():
    def step(model, new, past, mask):
        keys = torch.cat([past, model.key(new)], 1)
        if (lacking := keys.shape[1] - mask.shape[1]) > 0:
            mask = F.pad(mask, (0, lacking))
        return keys * mask[:, torch.arange(keys.shape[1]), None]

    inputs = torch.randn(2, 3, 8), torch.randn(2, 5, 8), torch.ones(2, 8)
    model = calibrated(Lambda(step, key=nn.Linear(8, 8)), *inputs)
    with pytest.warns(UserWarning, match="total"):
        result = export(model, *inputs, dynamic_shapes=({1: "new"}, {1: "past"}, {1: "total"}))
    session, (new, past) = Session(result.model), (torch.randn(2, 1, 8), torch.randn(2, 9, 8))
    y = torch.from_numpy(session.run(new, past, mask := torch.rand(2, 10))[0])
    assert relative_error(y, model(new, past, mask)) < 0.01
    with pytest.raises(QonnxError, match="this file needs"):
        session.run(new, past, torch.ones(2, 9))


def test_refusals():
    model, ids = gpt2(), tokenized(2, 6).input_ids
    with pytest.raises(QonnxError, match="takes no key-value cache"):
        export(nn.Linear(4, 4), torch.randn(2, 4), use_cache=True)
    with pytest.raises(QonnxError, match=r"attention_mask to have the shape \[2, 6\]"):
        export(model, ids, kwargs={"attention_mask": torch.ones(2, 5)}, use_cache=True)
    with pytest.raises(QonnxError, match="dynamic already"):
        export(model, ids, use_cache=True, dynamic_shapes={})
    with pytest.raises(QonnxError, match="StaticCache"):
        export(model, ids, transformers.StaticCache(model.config, 16))


@pytest.mark.slow
def test_a_mixture_of_experts_is_told_what_to_change():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    model = weights_only(transformers.MixtralForCausalLM(config).eval(), prompt := tokenized(2, 6))
    with pytest.raises(QonnxError, match=r'set_experts_implementation\("batched_mm"\)'):
        export(model, kwargs=prompt, dynamic_shapes={})
    model.set_experts_implementation("batched_mm")
    logits = Session(export(model, kwargs=prompt, dynamic_shapes={}).model).run(prompt)[0]
    assert relative_error(torch.from_numpy(logits), model(**prompt).logits) < 1e-5
