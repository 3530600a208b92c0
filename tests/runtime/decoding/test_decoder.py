"""`Decoder` gives the logits of a plain session, which copies its cache at each step."""

import functools
from collections import Counter

import numpy as np
import onnxruntime as ort
import pytest
import torch

from helpers import export, needs_tuned_kernels
from qonnx_runtime import Decoder, QonnxError, Session
from qonnx_torch import export_quantized, quantize
from tiny_transformers import gpt2, llama, mistral, prompts, t5, tokenized

pytestmark = pytest.mark.filterwarnings("ignore:The model has no quantizer")
MODELS = {
    "llama": llama,
    "mistral": mistral,
    "gpt2": lambda: gpt2(n_positions=256),
    "eager": lambda: llama(attn_implementation="eager"),
}


@functools.cache
def exported(name):
    torch.manual_seed(0)
    return export_quantized(MODELS[name](), prompts()[0], use_cache=True, verbose=False).model


def whole_text(proto, ids, mask, **inputs):
    session = ort.InferenceSession(proto.SerializeToString())
    for x in session.get_inputs():
        if "past" in x.shape:
            inputs[x.name] = np.zeros((len(ids), x.shape[1], 0, x.shape[3]), np.float32)
    inputs |= {"input_ids": ids} | ({} if mask is None else {"attention_mask": mask})
    return session.run(["logits"], inputs)[0]


def in_pieces(decoder, ids, mask, cuts=(3, 4, 5, 75, 76, 140), **inputs):
    cache, pieces = (
        decoder.new_cache(),
        zip(np.split(ids, cuts, 1), np.split(mask, cuts, 1), strict=True),
    )
    return np.concatenate([decoder.step(cache, *piece, keep=0, **inputs) for piece in pieces], 1)


def text(rows=2, length=141):
    return [x.numpy() for x in tokenized(rows, length, "left").values()]


def error(actual, expected, mask):
    return np.linalg.norm((actual - expected)[mask > 0]) / np.linalg.norm(expected[mask > 0])


@pytest.mark.parametrize("name", MODELS)
def test_steps_give_the_logits_of_the_whole_text(name):
    (ids, mask), decoder = text(), Decoder(exported(name), cache="float32", threads=2)
    assert error(in_pieces(decoder, ids, mask), whole_text(exported(name), ids, mask), mask) < 1e-5


@needs_tuned_kernels
@pytest.mark.parametrize(
    ("cache", "least", "most"), [("float16", 1e-5, 3e-3), ("int8", 3e-3, 0.04)]
)
def test_a_narrow_cache(cache, least, most):
    (ids, mask), proto = text(), exported("llama")
    actual = in_pieces(Decoder(proto, cache=cache), ids, mask)
    assert least < error(actual, whole_text(proto, ids, mask), mask) < most


@needs_tuned_kernels
def test_a_quantized_layer_takes_seven_nodes():
    qmodel, (ids, mask) = quantize(llama(), prompts(), verbose=False), text()
    proto = export_quantized(qmodel, use_cache=True, verbose=False).model
    decoder = Decoder(proto, cache="float32")
    assert Counter(decoder.kernels.values()) == {
        "BlockLinear": 9,
        "Normalize": 5,
        "CachedAttention": 2,
    }
    assert "Attention" in Session(proto, same_bits=False).kernels.values()
    assert error(in_pieces(decoder, ids, mask), whole_text(proto, ids, mask), mask) < 0.01


def test_the_last_logits_alone_and_a_fork():
    (ids, mask), decoder = text(length=9), Decoder(exported("llama"))
    every = decoder.step(decoder.new_cache(), ids, mask, keep=0)
    last = decoder.step(cache := decoder.new_cache(), ids[:, :8], mask[:, :8], keep=2)
    np.testing.assert_allclose(last, every[:, 6:8], atol=1e-4)
    fork = cache.copy()
    decoder.step(cache, ids[:, :3])
    np.testing.assert_allclose(decoder.step(fork, ids[:, 8:]), every[:, 8:], atol=1e-4)
    assert (len(cache), len(fork)) == (11, 9)


def test_an_encoder_decoder(tmp_path):
    source, (ids, _) = tokenized(2, 7, "right"), text()
    result = export_quantized(t5(), source, tmp_path / "t5.onnx", use_cache=True, verbose=False)
    encoder = Session(result.encoder.path)
    names = [info.name.replace("present", "past_key_values") for info in encoder.outputs]
    inputs = dict(zip(names, encoder.run(source), strict=True))
    inputs["encoder_attention_mask"], mask = source.attention_mask.numpy(), np.ones_like(ids)
    actual = in_pieces(Decoder(result.path, cache="float32"), ids, mask, **inputs)
    assert error(actual, whole_text(result.model, ids, None, **inputs), mask) < 1e-5


def test_a_failed_step_leaves_the_cache_as_it_was():
    (ids, mask), decoder = text(length=9), Decoder(exported("llama"))
    decoder.step(cache := decoder.new_cache(), ids, mask)
    expected = decoder.step(cache.copy(), ids[:, :1])
    for arguments, cause in (
        ((ids[:1],), r"shape \[2, tokens\]"),
        ((ids[:, :0],), r"shape \[2, tokens\]"),
        ((ids[:, :1], mask), "new tokens alone"),
        ((ids + 1000,), "token ids"),
        ((ids / 2,), "int64"),
    ):
        with pytest.raises(QonnxError, match=cause):
            decoder.step(cache, *arguments)
    with pytest.raises(QonnxError, match="new_cache"):
        Decoder(exported("llama")).step(cache, ids)
    np.testing.assert_array_equal(decoder.step(cache, ids[:, :1]), expected)


@needs_tuned_kernels
def test_keys_beyond_float16_are_refused():
    model, (ids, _) = mistral(), text(length=3)
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e6
    proto = export_quantized(model, prompts()[0], use_cache=True, verbose=False).model
    with pytest.raises(QonnxError, match='cache="float32"'):
        (decoder := Decoder(proto)).step(decoder.new_cache(), ids)
    decoder = Decoder(proto, cache="float32")
    assert np.isfinite(decoder.step(decoder.new_cache(), ids)).all()


def test_a_file_without_a_cache_is_refused():
    with pytest.raises(QonnxError, match="use_cache=True"):
        Decoder(export(torch.nn.Linear(4, 4), torch.randn(1, 4)).model)
