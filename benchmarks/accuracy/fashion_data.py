"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), and a small ResNet for it."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from qonnx_models.training import train_classifier

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
BATCH = 128


def load(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """`part` is "train" or "t10k"."""
    if not FOLDER.is_dir():
        raise SystemExit("Install Debian's dataset-fashion-mnist, or set FASHION_MNIST.")
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{part}-{name}.gz").read_bytes()), np.uint8)
        for name in ("images-idx3-ubyte", "labels-idx1-ubyte")
    )
    return torch.tensor(images[16:]).view(-1, 1, 28, 28) / 255, torch.tensor(labels[8:]).long()


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm1, self.norm2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride > 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = F.relu(self.norm1(self.conv1(x)))
        return F.relu(self.norm2(self.conv2(y)) + self.shortcut(x))


def small_resnet() -> nn.Module:
    stem = nn.Conv2d(1, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*stem, Block(32, 32, 1), Block(32, 64, 2), Block(64, 64, 1), *head)


def fit(model: nn.Module, epochs: float, rate: float) -> nn.Module:
    images, labels = load("train")
    torch.manual_seed(0)
    model.to(memory_format=torch.channels_last)
    train_classifier(model, images, labels, int(epochs * len(images) / BATCH), rate, BATCH)
    return model.to(memory_format=torch.contiguous_format)
