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


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()).relu().mean((2, 3)))


class Upsampler(nn.Module):
    """Version 2 left its transposed convolution in float."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Conv2d(3, 3, 3) for _ in range(3))
        self.up, self.head = nn.ConvTranspose2d(3, 3, 2, 2), nn.Conv2d(3, 2, 1)

    def forward(self, x):
        y = self.up(self.second(self.first(x).relu()).relu())
        return self.head(self.last(y.relu()).relu())


class SmallWeights(nn.Module):
    """Weights in FP8, in blocks and of 2 bits."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(64, n) / 8 for n in (108, 64, 64))
        self.two_bits = PACT(2, 0.2, signed=True)

    def forward(self, x):
        floats, blocks = self.weights[0].to(torch.float8_e4m3fn), self.weights[1].view(64, 2, 32)
        step = blocks.abs().amax(2, keepdim=True) / 7
        x = F.linear(x.flatten(1), floats.float())
        x = F.linear(x, ((blocks / step).round() * step).view(64, 64))
        return F.linear(x, self.two_bits(self.weights[2]))
