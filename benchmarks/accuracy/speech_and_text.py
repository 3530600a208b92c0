"""wav2vec2, distilgpt2 and MiniLM, scored on the exported file.

python -m benchmarks.accuracy.speech_and_text [wav2vec2] [distilgpt2] [minilm] [--share DIR]

The data come with Debian's pocketsphinx-testdata, asterisk-core-sounds-en and its -wav, and
python3-pattern: read speech from LibriVox and others, Allison Smith's telephone prompts, and Pang
and Lee's film reviews.
"""

import argparse
import csv
import gzip
import random
import re
import tempfile
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from scipy.signal import resample_poly
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.accuracy.sqnr import sqnr
from benchmarks.targets import Targets
from qonnx_runtime import Session
from qonnx_torch import Rule, export_quantized, quantize
from qonnx_torch._quantize.checkpoints.state import recipes

RATE = 16_000


class Result(nn.Module):
    """The first output of a model from transformers."""

    def __init__(self, model: nn.Module, **options) -> None:
        super().__init__()
        self.model, self.options = model.eval(), options

    def forward(self, x):
        return self.model(x, **self.options)[0]


def reviews(share: Path, name: str) -> list[str]:
    path = share / "doc/python3-pattern/test/corpora" / name
    with path.open(encoding="utf-8-sig") as file:
        texts = [row[1] for row in csv.reader(file)]
    random.Random(0).shuffle(texts)
    return texts


def word_errors(heard: list[str], said: list[str]) -> int:
    row = list(range(len(said) + 1))
    for i, word in enumerate(heard, 1):
        above, row = row, [i]
        for j, other in enumerate(said):
            row.append(min(above[j] + (word != other), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def integer_share(model: nn.Module, qmodel: nn.Module, x: torch.Tensor) -> float:
    """Of the products in Conv and Linear layers, those with 8-bit codes on both sides."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(x)
    counts = {
        key.partition(".")[2]: sum(n.values()) for key, n in counter.get_flop_counts().items()
    }
    total = integer = 0
    for path, module, recipe in recipes(qmodel):
        if isinstance(module, nn.Linear | nn.Conv1d):
            total += counts.get(path, 0)
            has_codes = any(e["sources"] or e["dynamic_top"] for e in recipe["layers"].values())
            # A grouped convolution runs in integers only if its result is rounded too.
            is_fused = any(entry["results"] for entry in recipe["layers"].values())
            integer += counts.get(path, 0) * (
                has_codes and (is_fused or getattr(module, "groups", 1) == 1)
            )
    return integer / total


def clip(samples: bytes, rate: int = RATE) -> torch.Tensor:
    x = torch.tensor(resample_poly(np.frombuffer(samples, np.int16), RATE, rate)).float()[None]
    return (x - x.mean()) / x.std()


def utterance(path: Path, text: str) -> tuple[torch.Tensor, list[str]]:
    with wave.open(str(path)) as file:
        x = clip(file.readframes(file.getnframes()), file.getframerate())
    return x, re.findall("[A-Z']+", text.upper())


def read_speech(share: Path) -> Iterator[tuple[torch.Tensor, list[str]]]:
    for name in ("librivox/transcription", "cards/cards.transcription"):
        listing = share / "pocketsphinx/test/data" / name
        for text, stem in re.findall(r"<s>(.*)</s> \((.*)\)", listing.read_text()):
            yield utterance(listing.with_name(f"{stem}.wav"), text)


def telephone_prompts(share: Path) -> Iterator[tuple[torch.Tensor, list[str]]]:
    """Those of eight words or more, whose transcript has no digits or signs."""
    with gzip.open(share / "doc/asterisk-core-sounds-en/core-sounds-en.txt.gz", "rt") as file:
        for stem, text in re.findall(r"(?m)^([a-z/-]+): ([A-Za-z ,.'?]+)$", file.read()):
            if len(text.split()) >= 8:
                yield utterance(share / f"asterisk/sounds/en_US_f_Allison/{stem}.wav", text)


def wav2vec2(share: Path, path: Path, targets: Targets) -> None:
    name = "facebook/wav2vec2-base-960h"
    model = Result(transformers.Wav2Vec2ForCTC.from_pretrained(name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tests = {"read speech": [*read_speech(share)], "telephone": [*telephone_prompts(share)]}
    batches = [clip(f.read_bytes()) for f in sorted((share / "pocketsphinx/test").rglob("*.raw"))]
    qmodel = quantize(model, batches)
    export_quantized(qmodel, (batches[0],), path, dynamic_shapes=({1: "samples"},), verbose=False)
    session = Session(path)

    def error_rate(logits: list[np.ndarray], said: tuple[list[str], ...]) -> float:
        heard = (tokenizer.decode(y.argmax(-1).tolist()).split() for y in logits)
        return 100 * sum(map(word_errors, heard, said)) / sum(map(len, said))

    for kind, test in tests.items():
        (clips, said), label = zip(*test, strict=True), f"wav2vec2, {kind}"
        with torch.no_grad():
            expected = [model(x)[0].numpy() for x in clips]
        actual = [session.run(x.numpy())[0][0] for x in clips]
        targets.note(f"{label}: SQNR, dB", sqnr(np.concatenate(actual), np.concatenate(expected)))
        exact = error_rate(expected, said)
        targets.note(f"{label}: float's word error on {sum(map(len, said))} words, %", exact)
        targets.at_most(f"{label}: ours", error_rate(actual, said), exact + 1)
    targets.at_least(
        "wav2vec2: products in integers", integer_share(model, qmodel, batches[0]), 0.8
    )


def distilgpt2(share: Path, path: Path, targets: Targets) -> None:
    name = "distilbert/distilgpt2"
    model = Result(transformers.AutoModelForCausalLM.from_pretrained(name), use_cache=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = reviews(share, "polarity-en-pang&lee1.csv")[:96]
    ids = torch.tensor(tokenizer(texts, truncation=True, max_length=128)["input_ids"])
    batches, test = ids[:64].split(4), ids[64:].split(4)
    qmodel = quantize(model, batches, weight_bits=4, rules={"*": Rule(group_size=32)})
    export_quantized(qmodel, (ids[:2],), path, verbose=False)
    session = Session(path)

    @torch.no_grad()
    def perplexity(run) -> float:
        losses = [F.cross_entropy(run(x)[:, :-1].flatten(0, 1), x[:, 1:].flatten()) for x in test]
        return float(torch.stack(losses).mean().exp())

    targets.note("distilgpt2: float's perplexity", exact := perplexity(model))
    ours = perplexity(lambda x: torch.from_numpy(session.run(x.numpy())[0]))
    targets.at_most("distilgpt2: its rise with 4-bit weights, %", 100 * (ours / exact - 1), 4)
    targets.note("distilgpt2: MB", path.stat().st_size / 1e6)


def minilm(share: Path, path: Path, targets: Targets) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    texts = reviews(share, "polarity-en-pang&lee2.csv")[:384]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=40)
    ids, mask = (torch.tensor(tokens[key]) for key in ("input_ids", "attention_mask"))
    qmodel = quantize(model, zip(ids[:128].split(8), mask[:128].split(8), strict=True))
    export_quantized(qmodel, (ids[:2], mask[:2]), path, verbose=False)
    ids, mask = ids[128:], mask[128:]
    with torch.no_grad():
        states = (
            model(ids, mask)[0],
            torch.from_numpy(Session(path).run(ids.numpy(), mask.numpy())[0]),
        )
    cosines = F.cosine_similarity(*((each * mask[..., None]).sum(1) for each in states))
    size = path.stat().st_size / sum(parameter.nbytes for parameter in model.parameters())
    targets.at_most("MiniLM: size against float", size, 0.28)
    targets.at_least("MiniLM: mean cosine of its sentence embeddings", float(cosines.mean()), 0.995)


TASKS = {task.__name__: task for task in (wav2vec2, distilgpt2, minilm)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--share", type=Path, default=Path("/usr/share"))
    arguments, report = parser.parse_args(), Targets()
    for each in arguments.tasks or TASKS:
        with tempfile.TemporaryDirectory() as temporary:
            TASKS[each](arguments.share, Path(temporary, "model.onnx"), report)
    report.finish()
