"""Pretrained decoders: cached and uncached files agree, and parity holds for a prompt and a step.

python -m benchmarks.export.decoders [distilgpt2] [smollm2] [t5] [--weights KIND] [--keep DIR]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.accuracy.sqnr import sqnr
from benchmarks.targets import Targets
from qonnx_models.generate import TEXTS, as_past, greedy
from qonnx_runtime import Session
from qonnx_torch import Rule, export_quantized, quantize, validate_parity

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    "t5": ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
}
# Accuracy is not the subject, so nothing is searched for or fitted.
RULES = {
    "w8a8": {"*": "static"},
    "w4": {"*": Rule(mode="weight_only", group_size=32, weight_bits=4)},
}
PROMPTS = ["translate English to German: The house by the river is old.", "It was late when we"]
STEPS = 12


def load(name: str, weights: str):
    """The float model, the one to export, and two prompts of which one is padded."""
    source, kind = MODELS[name]
    model = kind.from_pretrained(source, dtype=torch.float32).eval()
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = [tokenizer(text, return_tensors="pt") for text in TEXTS]
    if model.config.is_encoder_decoder:
        batches = [{**batch, "labels": batch.input_ids} for batch in batches]
    options = {"rules": RULES.get(weights), "rounding": "nearest", "min_sqnr": 0, "verbose": False}
    qmodel = model if weights == "float" else quantize(model, batches, **options)
    return model, qmodel, dict(tokenizer(PROMPTS, padding=True, return_tensors="pt"))


class Recording(Session):
    """Keeps the logits for the next token, of each run."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, threads=1)
        self.logits = []

    def run(self, *args, **kwargs):
        outputs = super().run(*args, **kwargs)
        self.logits.append(outputs[0][:, -1])
        return outputs


def generate(result, prompt, start: int):
    """The tokens that the cached file picks, and the logits behind them."""
    session, arrays = Recording(result.path), {k: x.numpy() for k, x in prompt.items()}
    ids, mask = arrays["input_ids"], arrays["attention_mask"]
    if result.encoder:
        encoder = Session(result.encoder.path, threads=1)
        cross = as_past(encoder, encoder.run(arrays))
        tokens = greedy(
            session, np.full((len(ids), 1), start), encoder_attention_mask=mask, **cross
        )
    else:
        tokens = greedy(session, ids, attention_mask=mask)
    picked = np.stack([next(tokens) for _ in range(STEPS)], 1)
    return torch.from_numpy(picked), np.stack(session.logits, 1)


def whole_text(prompt, tokens, start: int | None):
    """The inputs of one call without a cache that gives the same logits."""
    if start is not None:
        return prompt | {"decoder_input_ids": torch.nn.functional.pad(tokens, (1, -1), value=start)}
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, STEPS - 1), value=1)
    ids = torch.cat([prompt["input_ids"], tokens[:, :-1]], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions}


def last_step(qmodel, whole):
    """The call for the last token, with PyTorch's own cache of those before."""
    own = [name for name in whole if name.startswith("decoder_")] or list(whole)
    before = whole | {name: whole[name][:, :-1] for name in own}
    step = {name: x for name, x in whole.items() if name != "position_ids"}
    return step | {own[0]: whole[own[0]][:, -1:], "cache": qmodel(**before).past_key_values}


@torch.no_grad()
def check(targets: Targets, name: str, weights: str, folder: Path) -> None:
    model, qmodel, prompt = load(name, weights)
    path, label = folder / f"{name}.{weights}.onnx", f"{name}, {weights}"
    result = export_quantized(qmodel, f=path, kwargs=prompt, use_cache=True, verbose=False)
    start = model.config.decoder_start_token_id if result.encoder else None
    tokens, cached = generate(result, prompt, start)
    whole = whole_text(prompt, tokens, start)

    reports = [validate_parity(qmodel, path, batches=[prompt, last_step(qmodel, whole)])]
    if result.encoder:
        reports.append(validate_parity(qmodel, result.encoder.path, kwargs=prompt))
    failed = sum(not row.ok for report in reports for row in report.layers)
    targets.at_most(f"{label}: tensors that fail parity, in the prompt or a step", failed, 0)

    plain = export_quantized(qmodel, kwargs=whole, dynamic_shapes={}, verbose=False).model
    uncached = Session(plain, threads=1).run(whole)[0][:, -STEPS:]
    # A float sum in another order moves a few codes, and with them all that follows. That must
    # stay below the noise of quantizing itself.
    floor = sqnr(uncached, model(**whole).logits[:, -STEPS:].numpy()) if weights == "w8a8" else 80
    targets.at_least(f"{label}: cached against uncached, dB", sqnr(cached, uncached), floor)
    targets.note(f"{label}: share of equal tokens", (uncached.argmax(-1) == tokens.numpy()).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--weights", nargs="+", choices=["float", *RULES], default=["w8a8", "w4"])
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the files")
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            for weights in options.weights:
                check(targets, name, weights, options.keep or Path(folder))
    targets.finish()


if __name__ == "__main__":
    main()
