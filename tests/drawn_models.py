"""Small PyTorch models, drawn from a seed, with the habits that have misled exporters."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8
MASKED = -1e9


def conv(draw, inputs=WIDTH):
    size = draw.choice([1, 3])
    groups = draw.choice([1, 1, 1, 2, WIDTH]) if inputs == WIDTH else 1
    return nn.Conv2d(
        inputs, WIDTH, size, padding=size // 2, groups=groups, bias=draw.random() < 0.7
    )


def activation(draw):
    inplace = draw.random() < 0.5
    kinds = nn.ReLU, nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.LeakyReLU, nn.Hardsigmoid
    return draw.choice([*(kind(inplace=inplace) for kind in kinds), nn.GELU(), nn.Identity()])


class Step(nn.Module):
    """From `[batch, WIDTH, height, width]` to the same, but for the height and the width."""

    def __init__(self, kind, draw, example, shared):
        super().__init__()
        self.kind, self.act = kind, activation(draw)
        self.conv = shared if kind == "shared" else conv(draw, WIDTH * (1 + (kind == "concat")))
        self.norm = nn.BatchNorm2d(WIDTH, momentum=1.0) if draw.random() < 0.5 else nn.Identity()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.axis = draw.choice([0, 2, 3])
        self.limit = draw.randint(1, 8 * example[self.axis])
        self.factor = draw.choice([0.6, 0.75, 1.3, 1.5, 2.0])
        self.offset = draw.choice([0, 0.5, -3, 20])

    def forward(self, x, features):
        return getattr(self, f"_{self.kind}")(x, features)

    def _plain(self, x, _=None):
        return self.act(self.norm(self.conv(x)))

    _shared = _plain

    def _residual(self, x, _):
        return self.act(self.norm(self.conv(x)) + x)

    def _in_place(self, x, _):
        y = self.norm(self.conv(x))
        y += x
        y += 0
        y[:, :2] *= 2
        return self.act(y)

    def _gate(self, x, _):
        return x * F.hardsigmoid(self.conv(x.mean((2, 3), keepdim=True)))

    def _concat(self, x, _):
        return self._plain(torch.cat([x, x.flip(3).sigmoid()], 1))

    def _offset(self, x, _):
        return self._plain(x + self.offset)

    def _feature(self, x, features):
        features.append(y := self.norm(self.conv(x)))
        return F.max_pool2d(y, 3, 1, 1).relu()

    def _mask(self, x, features):
        scores = self.conv(x).masked_fill(torch.arange(WIDTH)[:, None, None] % 3 == 1, MASKED)
        features.append(scores)
        return x * scores.softmax(1)

    def _tokens(self, x, _):
        tokens = F.layer_norm(x.flatten(2).transpose(1, 2), [WIDTH])
        return self.act(self.linear(tokens)).transpose(1, 2).reshape(x.shape)

    def _pool(self, x, _):
        return F.avg_pool2d(self._plain(x), 2, ceil_mode=True)

    def _resize(self, x, _):
        return self._plain(F.interpolate(x, scale_factor=self.factor))

    def _threshold(self, x, _):
        return self._plain(1 - x if x.shape[self.axis] > self.limit else x)

    def _area(self, x, _):
        return self._plain(1 - x if x.shape[2] * x.shape[3] > 10 * self.limit else x)

    def _parity(self, x, _):
        return self._plain(F.pad(x, (0, 1)) if x.shape[3] % 2 else x)

    def _chunks(self, x, _):
        return torch.cat([self._plain(part) for part in x.split(self.limit, self.axis)], self.axis)

    def _crop(self, x, _):
        return self._plain(x[:, :, : self.limit])


ANY_SIZE = "plain shared residual in_place gate concat offset feature mask tokens"
# These may leave a condition on a size in the trace.
SIZED = "pool resize threshold area parity chunks crop"


class DrawnModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        self.shape = draw.randint(1, 4), 3, draw.randint(6, 12), draw.randint(6, 12)
        self.input_offset = draw.choice([0] * 6 + [5, 1000])
        self.squeezes = draw.random() < 0.15
        self.bits = draw.choice([8, 8, 8, 4])
        self.axes = draw.choice([[0], [0, 2, 3], [0, 2, 3], [3]])
        self.kinds = draw.choices(ANY_SIZE.split(), k=draw.randint(1, 3))
        self.kinds += draw.choices(SIZED.split(), k=draw.choice([0, 1, 1, 2]))
        draw.shuffle(self.kinds)
        self.stem, shared = (
            nn.Sequential(conv(draw, 3), nn.BatchNorm2d(WIDTH, momentum=1.0)),
            conv(draw),
        )
        self.steps = nn.ModuleList(Step(kind, draw, self.shape, shared) for kind in self.kinds)
        self.again, self.head = shared, nn.Linear(WIDTH, 5)
        with torch.no_grad():
            self(self.inputs((8, *self.shape[1:])))
        self.eval()

    @property
    def depends_on_sizes(self):
        return self.squeezes or not set(self.kinds).isdisjoint(SIZED.split())

    def inputs(self, shape):
        return self.input_offset + torch.randn(shape)

    def forward(self, x):
        x, features = self.stem(x), []
        for step in self.steps:
            x = step(x, features)
        x = self.again(x)
        pooled = F.adaptive_avg_pool2d(x, 1)
        return x, self.head(pooled.squeeze() if self.squeezes else pooled.flatten(1)), *features
