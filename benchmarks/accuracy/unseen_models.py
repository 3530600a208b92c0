"""Pretrained models from `from_pretrained` through `quantize`, export and parity, with no edits.

python -m benchmarks.accuracy.unseen_models [whisper] [detr] [gpt2]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.accuracy.sqnr import sqnr
from benchmarks.targets import Targets
from qonnx_models.photos import crops
from qonnx_runtime import Session
from qonnx_torch import export_quantized, quantize, validate_parity

TEXT = (Path(__file__).parents[2] / "docs" / "parity.md").read_text()


def whisper():
    """On chirps in noise. It takes 30 seconds of sound, and no other length."""
    name = "openai/whisper-tiny"
    features = transformers.AutoFeatureExtractor.from_pretrained(name)

    def batch(count, seed):
        random, time = np.random.default_rng(seed), np.arange(160_000) / 16_000
        sounds = [
            np.sin(random.uniform(50, 900) * time**2) + random.normal(0, 0.1, time.size)
            for _ in range(count)
        ]
        return {
            "input_features": features(
                sounds, sampling_rate=16_000, return_tensors="pt"
            ).input_features
        }

    return transformers.WhisperModel.from_pretrained(name).encoder, batch, None, ()


def detr():
    def batch(count, seed, height=224, width=256):
        return {"pixel_values": crops(count, seed, width)[:, :, :height].contiguous()}

    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return model, batch, {"pixel_values": {0: "batch", 2: "height", 3: "width"}}, (300, 333)


def gpt2():
    name = "distilbert/distilgpt2"
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids)

    def batch(count, seed, length=32):
        return {"input_ids": tokens[200 * seed :][: count * length].view(count, length)}

    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, batch, {"input_ids": {0: "batch", 1: "length"}}, (57,)


def main(names: list[str], path: Path) -> None:
    targets = Targets()
    for task in (task for task in (whisper, detr, gpt2) if task.__name__ in names or not names):
        model, batch, sizes, other_size = task()
        qmodel = quantize(model.eval(), [batch(2, seed) for seed in range(3)], verbose=False)
        export_quantized(qmodel, f=path, kwargs=batch(2, 0), dynamic_shapes=sizes, verbose=False)
        other = batch(3, 3, *other_size)
        report = validate_parity(qmodel, path, kwargs=other)
        targets.at_least(f"{task.__name__}: parity holds at another size", report.ok, 1)
        with torch.no_grad():
            expected = model(**other)[0].numpy()
        decibels = sqnr(Session(path).run(other)[0], expected)
        targets.note(f"{task.__name__}: first output against float, dB", decibels)
    targets.finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], Path(temporary, "model.onnx"))
