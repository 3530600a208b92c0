"""Tiny chains of layers, drawn from a seed, with every way to pad, pool, join and group."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from helpers import Lambda, batch_norm
from qonnx_torch import Rule


def _layer(name, axes):
    return getattr(nn, f"{name}{axes}d")


def conv(draw, x):
    channels, axes = x.shape[1], x.ndim - 2
    groups = draw.choice([1, 1, 1, 2, channels]) if channels % 2 == 0 else 1
    width = channels if groups > 2 else draw.choice([4, 6, 8, 16])
    size, stride = draw.choice([1, 2, 3, 3]), draw.choice([1, 1, 2])
    options = {
        "padding": draw.choice([0, 1, 1, 2, *["same"] * (stride == 1)]),
        "padding_mode": draw.choice(["zeros"] * 6 + ["reflect", "replicate", "circular"]),
        "dilation": draw.choice([1, 1, 1, 2]),
        "bias": draw.random() < 0.7,
    }
    layer = _layer("Conv", axes)(channels, width, size, stride, groups=groups, **options)
    has_norm = draw.random() < 0.3
    return nn.Sequential(layer, *[batch_norm(width, _layer("BatchNorm", axes))] * has_norm)


def transposed(draw, x):
    size, stride = draw.choice([2, 3, 4]), draw.choice([1, 2])
    groups = draw.choice([1, 1, 2]) if x.shape[1] % 2 == 0 else 1
    paddings = draw.randrange(2), draw.randrange(stride)
    return _layer("ConvTranspose", x.ndim - 2)(x.shape[1], 4, size, stride, *paddings, groups)


def activation(draw, _):
    kinds = "ReLU ReLU ReLU6 SiLU SiLU Hardswish LeakyReLU GELU Tanh Sigmoid Hardsigmoid PReLU ELU"
    return getattr(nn, draw.choice(kinds.split()))()


def _window(draw, x):
    sizes = [draw.choice([2, 3, 3, 5])] * (x.ndim - 2)
    sizes[0] = draw.choice([sizes[0]] * 3 + [1, 2])
    return sizes, draw.choice([1, 2, 2, 3]), [draw.randint(0, size // 2) for size in sizes]


def average(draw, x):
    ceil_mode, counts_padding = draw.random() < 0.4, draw.random() < 0.6
    return _layer("AvgPool", x.ndim - 2)(*_window(draw, x), ceil_mode, counts_padding)


def maximum(draw, x):
    options = {"dilation": draw.choice([1, 1, 1, 2]), "ceil_mode": draw.random() < 0.4}
    return _layer("MaxPool", x.ndim - 2)(*_window(draw, x), **options)


def adaptive(draw, x):
    kind, size = draw.choice([("Avg", 1), ("Avg", 2), ("Avg", 3), ("Max", 1)])
    # PyTorch translates a 3-d one only if it is global.
    return _layer(f"Adaptive{kind}Pool", x.ndim - 2)(size if x.ndim < 5 else 1)


def pad(draw, x):
    mode = draw.choice(["constant"] * 3 + ["reflect", "replicate"])
    value = draw.choice([0, 0, 0, 0.5, -1]) if mode == "constant" else None
    sizes = draw.choices([0, 1, 1, 2, -1 if mode == "constant" else 0], k=2 * (x.ndim - 2))
    return Lambda(lambda _, x: F.pad(x, sizes, mode, value))


def resize(draw, x):
    mode = draw.choice(["nearest", ["linear", "bilinear", "trilinear"][x.ndim - 3]])
    return nn.Upsample(scale_factor=draw.choice([2, 2, 1.5, 0.5]), mode=mode)


def branch(draw, x):
    same = _layer("Conv", x.ndim - 2)(x.shape[1], x.shape[1], 3, padding=1)
    pool = _layer(draw.choice(["AvgPool", "MaxPool"]), x.ndim - 2)(3, 1, 1)
    side = draw.choice([nn.Identity(), nn.Identity(), pool, activation(draw, x)])
    join = draw.choice([torch.add, torch.add, torch.sub, torch.mul, lambda *y: torch.cat(y, 1)])
    return Lambda(lambda m, x: join(m.same(x), m.side(x)), same=same, side=side)


def gate(_, x):
    axes, layer = tuple(range(2, x.ndim)), _layer("Conv", x.ndim - 2)(x.shape[1], x.shape[1], 1)
    return Lambda(lambda m, x: x * m.layer(x.mean(axes, keepdim=True)).sigmoid(), layer=layer)


def move(draw, _):
    moves = (
        lambda _, x: x.flip(-1),
        lambda _, x: x[:, 1:],
        lambda _, x: x[..., ::2],
        lambda _, x: x.transpose(1, -1),
        lambda _, x: F.pixel_shuffle(x, 2) if x.ndim == 4 else x,
        lambda _, x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
        lambda _, x: 0.5 - 2 * x,
    )
    return Lambda(draw.choice(moves))


def tokens(draw, x):
    """A Linear on the channels, as in a transformer."""
    channels, attends = x.shape[1], draw.random() < 0.3
    norm = nn.LayerNorm(channels) if channels > 3 and draw.random() < 0.4 else nn.Identity()

    def forward(m, x):
        y = m.linear(m.norm(x.flatten(2).transpose(1, 2)))
        y = (y @ y.transpose(1, 2)).softmax(-1) @ y if attends else y
        return y.transpose(1, 2).unflatten(2, x.shape[2:])

    return Lambda(forward, norm=norm, linear=nn.Linear(channels, draw.choice([4, 8, 20])))


def head(_, x):
    return nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 16))


STEPS = (conv, activation, average, pad, branch) * 2
STEPS += (average, maximum, maximum, transposed, adaptive, resize, gate, move, tokens)


def drawn_chain(seed):
    """A model, its input, and options for `quantize`."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    axes = draw.choice([1, 2, 2, 2, 2, 3])
    sizes = [draw.randint(4, 6 if axes == 3 else 10) for _ in range(axes)]
    x = y = torch.randn(4, draw.choice([3, 4, 8]), *sizes) + draw.choice([0, 0, 0, 2])
    kinds = [
        conv,
        *[activation] * (draw.random() < 0.5),
        *draw.choices(STEPS, k=draw.randint(1, 3)),
    ]
    model = nn.Sequential()
    for kind in (*kinds, draw.choice([conv, conv, head])):
        # A draw may not suit the size that the tensor has by now.
        for _ in range(8):
            try:
                result = (step := kind(draw, y).eval())(y).detach()
            except (RuntimeError, AssertionError):
                continue
            if 0 < result.numel() < 20_000 and result.isfinite().all():
                model.add_module(f"{kind.__name__}{len(model)}", step)
                y = result
                break
    options = draw.choice([{}] * 4 + [{"weight_bits": 4}, {"activation_bits": 6}])
    group = {"weight_bits": draw.choice([4, 8]), "group_size": draw.choice([16, 32])}
    rules = [Rule(**group), Rule(mode="weight_only", **group), "weight_only", "dynamic", "precise"]
    if any(isinstance(each, nn.Linear) for each in model.modules()) and draw.random() < 0.6:
        options["rules"] = {nn.Linear: draw.choice(rules)}
    return model.eval(), x, options
