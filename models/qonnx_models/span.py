"""SPAN (Wan et al., arXiv 2311.12770), which doubles the size of a photo.

Each convolution trains as parallel branches. In eval mode it overwrites a fused convolution's
weights on every call.

python -m qonnx_models.span
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qonnx_models.example import ship
from qonnx_models.photos import patches
from qonnx_models.training import train
from qonnx_torch import quantize


class BranchedConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.widen = nn.Conv2d(inputs, 2 * inputs, 1)
        self.filter = nn.Conv2d(2 * inputs, 2 * outputs, 3)
        self.narrow = nn.Conv2d(2 * outputs, outputs, 1)
        self.skip = nn.Conv2d(inputs, outputs, 1)
        self.fused = nn.Conv2d(inputs, outputs, 3, padding=1).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.narrow(self.filter(self.widen(F.pad(x, (1, 1, 1, 1))))) + self.skip(x)
        self._fuse()
        return self.fused(x)

    @torch.no_grad()
    def _fuse(self) -> None:
        widen, narrow = self.widen.weight.flatten(1), self.narrow.weight.flatten(1)
        weight = torch.einsum("om,mnhw,ni->oihw", narrow, self.filter.weight, widen)
        inner = F.linear(
            self.widen.get_parameter("bias"), self.filter.weight.sum((2, 3)), self.filter.bias
        )
        self.fused.weight.data = weight + F.pad(self.skip.weight, (1, 1, 1, 1))
        bias = F.linear(inner, narrow, self.narrow.bias) + self.skip.get_parameter("bias")
        self.fused.get_parameter("bias").data = bias


class AttentionBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(BranchedConv(width, width) for _ in range(3))
        self.activation = nn.SiLU(inplace=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first = self.activation(self.convs[0](x))
        last = self.convs[2](self.activation(self.convs[1](first)))
        return (last + x) * (torch.sigmoid(last) - 0.5), first


class Span(nn.Module):
    def __init__(self, width: int = 48, depth: int = 6, pixel_range: float = 255.0) -> None:
        super().__init__()
        self.mean = torch.tensor([0.4488, 0.4371, 0.4040]).view(1, 3, 1, 1)
        self.pixel_range = pixel_range
        self.stem, self.end = BranchedConv(3, width), BranchedConv(width, width)
        self.blocks = nn.ModuleList(AttentionBlock(width) for _ in range(depth))
        self.join = nn.Conv2d(4 * width, width, 1)
        self.upsample = nn.Sequential(nn.Conv2d(width, 12, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x: Tensor) -> Tensor:
        self.mean = self.mean.type_as(x)
        features = [y := self.stem((x - self.mean) * self.pixel_range)]
        for block in self.blocks:
            y, inner = block(y)
            features += [y] * (block is self.blocks[0])
        return self.upsample(self.join(torch.cat([*features, inner, self.end(y)], 1)))


def pairs(count: int, seed: int, size: int, unseen: bool = False) -> tuple[Tensor, Tensor]:
    """Photos at half the size, and as they are."""
    large = patches(count, seed, 2 * size, unseen)
    return F.interpolate(large, size, mode="bicubic", antialias=True).clamp(0, 1), large


def psnr(actual: Tensor, expected: Tensor) -> float:
    """The mean over the photos, in dB."""
    errors = (actual.detach().clamp(0, 1) - expected).square().mean((1, 2, 3))
    return -10 * errors.log10().mean().item()


def trained(steps: int) -> nn.Module:
    """A small one, with the pixel range that suits a brief training."""
    torch.manual_seed(0)
    model, seeds = Span(width=16, depth=3, pixel_range=4.0), iter(range(steps))

    def loss() -> Tensor:
        small, large = pairs(8, next(seeds), 24)
        return F.l1_loss(model(small), large)

    train(model, loss, steps, rate=5e-3, weight_decay=0)
    return model


def calibration_batches() -> tuple[Tensor, ...]:
    return pairs(64, seed=10**6, size=48)[0].split(8)


def main(steps: int = 400) -> None:
    model, (small, large) = trained(steps), pairs(16, seed=0, size=96, unseen=True)
    qmodel, strip = quantize(model, calibration_batches()), torch.rand(1, 3, 40, 800)
    sizes = ({0: "batch", 2: "height", 3: "width"},)
    session = ship(qmodel, (small[:2],), (strip,), dynamic_shapes=sizes)
    ours = torch.from_numpy(session.run(small.numpy())[0])
    print(f"{psnr(ours, large):.2f} dB on unseen photos; float {psnr(model(small), large):.2f} dB")


if __name__ == "__main__":
    main()
