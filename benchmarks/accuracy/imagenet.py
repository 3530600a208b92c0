"""Post-training quantization on labelled ImageNet photos, scored on the exported file.

python -m benchmarks.accuracy.imagenet FOLDER [ROW ...] [--scored N] [--peers] [--speed]

FOLDER holds all 1,000 classes, as subfolders or as in EliSchwartz/imagenet-sample-images on GitHub.
"""

import argparse
import functools
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import transformers
from torch import nn
from torchvision.transforms import v2

from benchmarks.accuracy.labelled_images import Score, labelled_files, logits_of, read
from benchmarks.targets import Targets
from qonnx_core.timing import median_times
from qonnx_models.measure import on_ours
from qonnx_torch import export_quantized, quantize


@dataclass(frozen=True)
class Row:
    model: str
    weight_bits: int = 8
    activation_bits: int = 8
    rounding: str = "auto"
    # Random crops of each calibration photo, beside its middle.
    crops: int = 0
    # The targets, as fields of `Score`.
    agrees: float | None = None
    lost: float | None = None
    agrees_when_sure: float | None = None
    sqnr: float | None = None
    # The target for the time in `quantize`.
    seconds: float | None = None


ROWS = {
    "resnet18-w8a8": Row("resnet18.a1_in1k", agrees=97),
    "resnet18-w4a8": Row("resnet18.a1_in1k", 4, agrees=87, lost=1.5, seconds=300),
    "resnet18-w4a4": Row("resnet18.a1_in1k", 4, 4, agrees=82, lost=5),
    "resnet18-w4a4-learned": Row("resnet18.a1_in1k", 4, 4, "learned", 5, lost=1.9, seconds=1800),
    # timm has the same weights, as resnet50.a1_in1k.
    "resnet50": Row("microsoft/resnet-50", sqnr=33, agrees_when_sure=95),
    "vit": Row("google/vit-base-patch16-224", sqnr=25),
}


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def load(name: str):
    """The model, and what turns a photo into its input."""
    if "/" not in name:
        model = timm.create_model(name, pretrained=True).eval()
        return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return Logits(model).eval(), lambda image: processor(image, return_tensors="pt").pixel_values[0]


@functools.lru_cache(maxsize=1)
def task(name: str, folder: Path, calibration: int, scored: int):
    """The model, its calibration batches, and other photos with their labels and float logits."""
    (model, transform), (files, labels) = load(name), labelled_files(folder)
    chosen = slice(calibration, calibration + scored)
    batches, images = read(files[:calibration], transform).split(8), read(files[chosen], transform)
    return model, batches, images, labels[chosen], logits_of(model, images)


def measure(name: str, options: argparse.Namespace, folder: Path, targets: Targets) -> None:
    row, path = ROWS[name], folder / "ours.onnx"
    model, batches, images, labels, expected = task(
        row.model, options.folder, options.calibration, options.scored
    )
    bits = {"weight_bits": row.weight_bits, "activation_bits": row.activation_bits}
    crop = v2.Compose(
        [v2.RandomResizedCrop(images.shape[2:], (0.35, 1)), v2.RandomHorizontalFlip()]
    )
    crops = [torch.stack([*map(crop, batch)]) for _ in range(row.crops) for batch in batches]

    start = time.perf_counter()
    qmodel = quantize(model, [*batches, *crops], **bits, rounding=row.rounding)
    timed = f"{name}: seconds in quantize", time.perf_counter() - start
    targets.at_most(*timed, row.seconds) if options.speed and row.seconds else targets.note(*timed)
    export_quantized(qmodel, (images[:2],), path, verbose=False)
    score = Score.of(logits_of(path, images), expected, labels)
    print(f"{name}, {len(images)} photos, {path.stat().st_size / 1e6:.1f} MB: {score}", flush=True)
    for field in ("agrees", "agrees_when_sure", "sqnr", "lost"):
        if (target := getattr(row, field)) is not None:
            check = targets.at_most if field == "lost" else targets.at_least
            check(f"{name}: {field}", getattr(score, field), target)

    if options.speed:
        plain = quantize(model, batches[:1], **bits, smoothing=False, rounding="nearest")
        export_quantized(plain, (images[:2],), other := folder / "plain.onnx", verbose=False)
        runs = {each.stem: on_ours(each, images[:1].numpy()) for each in (path, other)}
        times = median_times(runs, seconds=10)
        targets.at_least(
            f"{name}: speed against plain rounding", times["plain"] / times["ours"], 0.9
        )
    if options.peers:
        from benchmarks.accuracy import low_bit_peers

        for label, peer in low_bit_peers.quantized(model, batches, **bits):
            print(
                f"{name}, {label}: {Score.of(logits_of(peer, images), expected, labels)}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--calibration", type=int, default=128, help="how many photos")
    parser.add_argument("--scored", type=int, default=872, help="how many other photos")
    parser.add_argument("--peers", action="store_true", help="also run NNCF and Brevitas")
    parser.add_argument("--speed", action="store_true", help="also time quantize and the file")
    arguments, report = parser.parse_args(), Targets()
    torch.manual_seed(0)
    for each in arguments.rows or ROWS:
        with tempfile.TemporaryDirectory() as temporary:
            measure(each, arguments, Path(temporary), report)
    report.finish()
