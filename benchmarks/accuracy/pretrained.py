"""Pretrained models at 8 bits, beside onnxruntime.quantization and Brevitas.

python -m benchmarks.accuracy.pretrained [distilbert] [vit] [resnet50]
"""

import csv
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import nn

from benchmarks import peers
from benchmarks.accuracy.sqnr import sqnr
from benchmarks.targets import Targets
from qonnx_core.graph.layers import INTEGER_LAYERS
from qonnx_models.measure import operators_run
from qonnx_models.photos import crops
from qonnx_runtime import Session
from qonnx_torch import export_quantized, quantize

# Sentences from film reviews (Pang and Lee, 2005), as Debian's python3-pattern ships them.
SENTENCES = "/usr/share/doc/python3-pattern/test/corpora/polarity-en-pang&lee2.csv"


def text_task():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    path = Path(os.environ.get("SENTENCES", SENTENCES))
    if not path.exists():
        raise SystemExit("Install Debian's python3-pattern, or set SENTENCES.")
    with path.open(encoding="utf-8-sig") as file:
        sentences = [row[1] for row in csv.reader(file)]
    random.Random(0).shuffle(sentences)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(sentences[:1128], padding="max_length", truncation=True, max_length=40)
    ids, mask = (torch.tensor(tokens[key]).split(8) for key in ("input_ids", "attention_mask"))
    batches = list(zip(ids, mask, strict=True))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, batches[:16], batches[16:]


def image_task(name: str, between_ones: bool = False):
    def batches(count, seed):
        images = crops(count, seed)
        if between_ones:
            mean, usual = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[
                ..., None, None
            ]
            images = (images * usual + mean - 0.5) / 0.5
        return [(batch,) for batch in images.split(4)]

    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, batches(28, seed=0), batches(28, seed=1)


TASKS = {
    "distilbert": text_task,
    "vit": lambda: image_task("google/vit-base-patch16-224", between_ones=True),
    "resnet50": lambda: image_task("microsoft/resnet-50"),
}


def logits_of(source, batches) -> np.ndarray:
    if isinstance(source, nn.Module):
        with torch.no_grad():
            return np.concatenate([source(*batch).numpy() for batch in batches])
    session = Session(source)
    return np.concatenate([session.run(*(x.numpy() for x in batch))[0] for batch in batches])


def compare(name: str, folder: Path, targets: Targets) -> None:
    original, calibration, test = TASKS[name]()
    model, ours, plain = peers.Logits(original).eval(), folder / "ours.onnx", folder / "float.onnx"
    expected = logits_of(model, test)

    def score(label: str, source) -> tuple[float, float]:
        actual = logits_of(source, test)
        decibels = sqnr(actual, expected)
        agreement = np.mean(actual.argmax(1) == expected.argmax(1))
        targets.note(f"{name}, {label}: dB; top-1 agrees on {agreement:.1%}", decibels)
        return decibels, agreement

    export_quantized(quantize(original, calibration), calibration[0], ours, verbose=False)
    decibels, agreement = score("ours", ours)
    kernels = operators_run(ours, *(x.numpy() for x in test[0]), ours=False)
    integer = sum(kernels[k] for k in INTEGER_LAYERS)
    layers = sum(isinstance(module, nn.Linear | nn.Conv2d) for module in model.modules())
    targets.at_least(f"{name}: layers in integers", integer, layers)
    if name == "distilbert":
        targets.at_least(f"{name}: agreement with float", agreement, 0.98)
    precise = quantize(original, calibration, rules={"*": "precise"})
    export_quantized(precise, calibration[0], ours, verbose=False)
    decibels = max(decibels, score("ours, precise", ours)[0])
    if not peers.ENABLED:
        return

    names = [f"input{i}" for i in range(len(test[0]))]
    torch.onnx.export(model, test[0], plain, input_names=names, external_data=False, verbose=False)
    feeds = [{n: x.numpy() for n, x in zip(names, batch, strict=True)} for batch in calibration]
    settings = {
        "onnxruntime": peers.by_onnxruntime(plain, feeds, dynamic=name != "resnet50"),
        "Brevitas": peers.by_brevitas(model, calibration),
    }
    for peer, results in settings.items():
        best = max(score(f"{peer} ({label})", result)[0] for label, result in results)
        if name != "distilbert":
            targets.at_least(f"{name}: our best, in dB above that of {peer}", decibels - best, 0)


if __name__ == "__main__":
    targets = Targets()
    for name in sys.argv[1:] or TASKS:
        with tempfile.TemporaryDirectory() as temporary:
            compare(name, Path(temporary), targets)
    targets.finish()
