"""What a text model needs with no options: tokenizers' batches, labels, lengths and `generate`."""

import warnings

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from helpers import relative_error
from qonnx_runtime import QonnxError, Session
from qonnx_torch import export_quantized, load_quantized, quantize, validate_parity
from qonnx_torch._support.example_inputs import example_inputs, varied_axes
from tiny_transformers import VOCABULARY, gpt2, neox, t5, tokenized


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, 2)

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.head((self.embed(input_ids) * attention_mask[..., None]).mean(1))
        loss = {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        return loss | {"logits": logits}


def labelled(*lengths):
    return [tokenized(2, length) | {"labels": torch.tensor([0, 1])} for length in lengths]


def interface(model, *args, **options):
    session = Session(export_quantized(model, *args, verbose=False, **options).model)
    return {x.name: x.shape for x in (*session.inputs, *session.outputs)}


def test_the_default_file_takes_any_length_and_no_labels():
    model, batches = Classifier().eval(), labelled(5, 9)
    qmodel = load_quantized(model, quantize(model, batches, verbose=False).state_dict())
    result = export_quantized(qmodel, verbose=False)
    session, text = Session(result.model), ("batch", "sequence")
    assert {x.name: x.shape for x in session.inputs} == {"input_ids": text, "attention_mask": text}
    (logits,) = session.run(batch := tokenized(3, 14, "right"))
    assert relative_error(torch.from_numpy(logits), qmodel(**batch)["logits"]) < 0.01
    assert validate_parity(qmodel, result.model, batches=batches).ok


def test_an_example_keeps_its_labels_and_gets_the_varied_axes():
    qmodel = quantize(Classifier().eval(), batches := labelled(5, 9), verbose=False)
    shapes = interface(qmodel, batches[0])
    assert (shapes["input_ids"], shapes["labels"], shapes["loss"]) == (
        ("batch", "sequence"),
        ("batch",),
        (),
    )


def test_a_length_that_never_varied_is_fixed():
    qmodel = quantize(Classifier().eval(), labelled(5, 5), verbose=False)
    assert interface(qmodel)["input_ids"] == ("batch", 5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_labels_stay_where_they_change_the_result():
    class Critic(Classifier):
        def forward(self, x, labels=None):
            return self.head(x if labels is None else x + self.embed(labels))[:, :1]

    batch = {"x": torch.randn(1, 8), "labels": torch.tensor([3])}
    assert "labels" in interface(quantize(Critic().eval(), [batch], verbose=False))


def test_a_tokenizers_batch_as_the_one_argument():
    class Whole(Classifier):
        def forward(self, batch):
            return super().forward(batch.input_ids, batch.attention_mask)

    batches = [(tokenized(2, 5),), (tokenized(2, 7),)]
    qmodel = quantize(Whole().eval(), batches, verbose=False)
    assert interface(qmodel, batches[0])["batch_attention_mask"] == ("batch", "sequence")


@pytest.mark.parametrize(("build", "bits"), [(gpt2, 4), (t5, 8)])
def test_calibrating_through_generate(build, bits):
    def generate(model, batch, count=2):
        return model.generate(**batch, max_new_tokens=count, num_beams=2)

    model, batches = build(), [tokenized(2, 6), tokenized(2, 6)]
    qmodel = quantize(model, batches, weight_bits=bits, forward=generate, min_sqnr=0, verbose=False)
    with warnings.catch_warnings(action="error"):
        generate(qmodel, batches[0], count=5)
        _, example = example_inputs(qmodel)
        assert 0 < relative_error(qmodel(**example).logits, model(**example).logits) < 0.5
    grown = {name for name, axes in zip(example, varied_axes(qmodel), strict=True) if axes[1] == 0}
    assert grown == ({"decoder_input_ids"} if build is t5 else {"input_ids", "attention_mask"})


@pytest.mark.parametrize("build", [gpt2, t5])
def test_what_save_pretrained_wrote_loads(build, tmp_path):
    batch = tokenized(2, 6)
    batch["labels"] = batch.input_ids
    qmodel = quantize(build(), [batch], rules={nn.Embedding: "weight_only"}, verbose=False)
    qmodel(**batch).loss.backward()
    torch.optim.SGD(qmodel.parameters(), lr=0.1).step()
    qmodel.save_pretrained(tmp_path)
    loaded = load_quantized(build(), safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert torch.equal(loaded(**batch).logits, qmodel(**batch).logits)


@pytest.mark.parametrize("shard", ["1GB", "4KB"])
def test_a_folder_loads_though_transformers_would_rename_its_keys(shard, tmp_path):
    qmodel = quantize(neox(), [batch := tokenized(2, 6)], min_sqnr=0, verbose=False)
    with pytest.raises(QonnxError, match="a folder from save_pretrained"):
        load_quantized(neox(), tmp_path)
    qmodel.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors").exists() == (shard == "1GB")
    assert torch.equal(load_quantized(neox(), tmp_path)(**batch).logits, qmodel(**batch).logits)
    assert torch.equal(type(qmodel).from_pretrained(tmp_path).lm_head.weight, qmodel.lm_head.weight)
