"""Read a folder of labelled images, and score a model or a file on them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from benchmarks.accuracy.sqnr import sqnr
from qonnx_runtime import Session

_SUFFIXES = (".jpg", ".jpeg", ".png")


def labelled_files(folder: Path) -> tuple[list[Path], torch.Tensor]:
    """In a seeded order, with the rank of each class's name among all names as its label.

    A class is a subfolder or, in a flat folder, the start of a name such as `n01440764_tench.JPEG`.
    """
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    if not files:
        raise SystemExit(f"{folder} holds no images.")
    files = [files[i] for i in np.random.default_rng(0).permutation(len(files))]
    names = [f.name.split("_")[0] if f.parent == folder else f.parent.name for f in files]
    return files, torch.from_numpy(np.unique(names, return_inverse=True)[1])


def read(files: list[Path], transform) -> torch.Tensor:
    return torch.stack([transform(Image.open(file).convert("RGB")) for file in files])


def logits_of(source: nn.Module | Path, images: torch.Tensor, batch: int = 8) -> np.ndarray:
    if isinstance(source, Path):
        session = Session(source)
        return np.concatenate([session.run(x.numpy())[0] for x in images.split(batch)])
    with torch.no_grad():
        return np.concatenate([source(x).numpy() for x in images.split(batch)])


@dataclass(frozen=True)
class Score:
    # In percent, and in points of it.
    top1: float
    lost: float
    agrees: float
    # Among the images to whose class float gives over half of the probability.
    agrees_when_sure: float
    sqnr: float

    @classmethod
    def of(cls, actual: np.ndarray, expected: np.ndarray, labels: torch.Tensor) -> "Score":
        top1, float_top1 = (
            100 * np.mean(y.argmax(1) == labels.numpy()) for y in (actual, expected)
        )
        same = actual.argmax(1) == expected.argmax(1)
        is_sure = torch.from_numpy(expected).softmax(1).amax(1).numpy() > 0.5
        decibels = sqnr(actual, expected)
        return cls(top1, float_top1 - top1, 100 * same.mean(), 100 * same[is_sure].mean(), decibels)

    def __str__(self) -> str:
        return (
            f"top-1 {self.top1:.1f}% ({self.lost:.1f} lost), float's class on {self.agrees:.1f}% "
            f"({self.agrees_when_sure:.1f}% where float is sure), SQNR {self.sqnr:.1f} dB"
        )
