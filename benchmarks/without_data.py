"""`quantize_onnx` without data, beside the file of onnxruntime's `quantize_dynamic`.

python -m benchmarks.without_data [minilm] [lstm] [decoder]
"""

import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from benchmarks.accuracy.onnx_files import Feeds, minilm, plain, sqnr
from benchmarks.accuracy.speech_and_text import reviews
from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_runtime import Session, quantize_onnx
from qonnx_torch import export_pretrained


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, 256), nn.Linear(1024, 20)
        self.lstm = nn.LSTM(256, 512, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


def lstm(folder: Path) -> tuple[Path, Callable[[int], Feeds]]:
    """An untrained tagger."""

    def feeds(seed: int) -> Feeds:
        return {"ids": np.random.default_rng(seed).integers(5000, size=(1, 64))}

    torch.manual_seed(0)
    path, ids = folder / "float.onnx", torch.from_numpy(feeds(0)["ids"])
    torch.onnx.export(Tagger().eval(), (ids,), path, input_names=["ids"], dynamo=False)
    return path, feeds


def decoder(folder: Path) -> tuple[Path, Callable[[int], Feeds]]:
    """The merged decoder of T5-small, on the first 16 tokens of a translation's source."""
    name = "google-t5/t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = reviews(Path("/usr/share"), "polarity-en-pang&lee1.csv")
    example = tokenizer(texts[:2], truncation=True, max_length=32, return_tensors="pt")
    export_pretrained(model, folder, kwargs=dict(example), verbose=False)
    path = folder / "onnx/decoder_model_merged.onnx"
    heads, width = model.config.num_heads, model.config.d_kv
    names = [x.name for x in ort.InferenceSession(path).get_inputs() if "past" in x.name]

    @torch.no_grad()
    def feeds(seed: int) -> Feeds:
        batch = tokenizer(texts[seed], truncation=True, max_length=32, return_tensors="pt")
        return dict.fromkeys(names, np.zeros((1, heads, 0, width), "f")) | {
            "input_ids": np.pad(batch.input_ids[:, :15], ((0, 0), (1, 0))),
            "encoder_hidden_states": model.encoder(**batch)[0].numpy(),
            "encoder_attention_mask": batch.attention_mask.numpy(),
            "use_cache_branch": np.array([False]),
        }

    return path, feeds


FILES = {"minilm": minilm, "lstm": lstm, "decoder": decoder}


def measure(targets: Targets, name: str, folder: Path) -> None:
    source, feeds = FILES[name](folder)
    ours, theirs, batches = folder / "ours.onnx", folder / "theirs.onnx", [*map(feeds, range(16))]
    quantize_onnx(source, None, ours, verbose=False)
    quantize_dynamic(source, theirs, extra_options={"EnableSubgraph": True})
    size, own = theirs.stat().st_size, ours.stat().st_size
    targets.note(f"{name}: size against float", own / source.stat().st_size)
    targets.at_most(f"{name}: size against quantize_dynamic's", own / size, 1)
    runs = {"Session": Session(ours, threads=1).run, "plain": plain(ours), "theirs": plain(theirs)}
    score = partial(sqnr, batches=batches, expected=[y[0] for y in map(plain(source), batches)])
    targets.at_least(f"{name}: SQNR, dB", score(runs["plain"]), round(score(runs["theirs"]), 1))
    times = median_times({key: partial(run, batches[0]) for key, run in runs.items()}, 5)
    for key, goal in (("plain", 1), ("Session", 1.3)):
        targets.at_least(f"{name}: speed, {key}", times["theirs"] / times[key], goal)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    report = Targets()
    for each in sys.argv[1:] or FILES:
        with tempfile.TemporaryDirectory() as temporary:
            measure(report, each, Path(temporary))
    report.finish()
