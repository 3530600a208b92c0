"""The models behind the stored samples. Pickles name this module, and the text of its calls."""

import torch
import torch.nn.functional as F
from torch import nn

from qonnx_torch import PACT, HardSigmoid, HardSwish


class Opaque(nn.Module):
    def forward(self, x):
        return torch.from_numpy((x.detach().numpy() * 8).round().clip(-16, 15) / 8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.clip = PACT(4, 2.0, rounding="floor", low=-0.7)
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.signed = PACT(5, 2.0, signed=True)
        self.gate, self.swish, self.head = HardSigmoid(), HardSwish(), nn.Linear(4, 3)

    def forward(self, x):
        y = self.signed(self.norm(self.conv(F.relu(x))))
        y = self.swish(y) * self.gate(y)
        return self.head(y.mean((2, 3))) + self.clip(x).mean((2, 3))


class Reader(nn.Module):
    """It has all that version 3 of the checkpoints added."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(12, 8), nn.Linear(8, 12)
        self.head.weight = self.embed.weight
        self.first, self.second, self.mix = nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 2), nn.Linear(8, 8)

    def forward(self, ids):
        y = self.second(self.first(self.embed(ids).mT).relu())
        return self.head(self.mix(y.mT))
