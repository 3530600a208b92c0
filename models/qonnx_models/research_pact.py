"""PACT as research code writes it, with nothing of ours: nested Functions that round down.

python -m qonnx_models.research_pact
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from qonnx_models.digits import load_data
from qonnx_models.example import ship
from qonnx_models.training import train_classifier


class _UpperBound(torch.autograd.Function):
    """A signed grid learns only its lower bound."""

    @staticmethod
    def forward(ctx: Any, low: Tensor, levels: int) -> Tensor:
        ctx.factor = 2 / levels - 1
        return low * ctx.factor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


class _Floor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.floor()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, low: Tensor, high: Tensor, levels: int) -> Tensor:
        ctx.save_for_backward(x, low, high)
        quantum = (high - low) / (levels - 1)
        inside = (x - low).clamp(torch.zeros_like(low), high + quantum / 4 - low)
        return _Floor.apply(inside / quantum) * quantum + low

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, high = ctx.saved_tensors
        to_low, to_high = grad * (x < low), grad * (x >= high)
        bounds = to_low.sum_to_size(low.shape), to_high.sum_to_size(high.shape)
        return grad - to_low - to_high, *bounds, None


class FloorPact(nn.Module):
    def __init__(self, bits: int, clip: Tensor, signed: bool) -> None:
        super().__init__()
        self.levels, self.signed, self.clip = 2**bits, signed, nn.Parameter(clip)

    def forward(self, x: Tensor) -> Tensor:
        if self.signed:
            low, high = -self.clip, _UpperBound.apply(-self.clip, self.levels)
        else:
            low, high = torch.zeros_like(self.clip), self.clip
        return _Clip.apply(x, low, high, self.levels)


def with_floor_pact(model: nn.Module, bits: int = 7, clip: float = 6.0) -> nn.Module:
    """A copy with a quantizer on the input and on every weight, and one in place of each ReLU."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.ReLU):
                setattr(parent, name, FloorPact(bits, torch.tensor(clip), signed=False))
            elif isinstance(child, nn.Conv2d | nn.Linear):
                weight = child.weight.detach()
                largest = weight.abs().amax(list(range(1, weight.ndim)), keepdim=True)
                quantizer = FloorPact(bits, largest.clamp(min=1e-8), signed=True)
                parametrize.register_parametrization(child, "weight", quantizer)
    return nn.Sequential(FloorPact(8, torch.tensor(3.0), signed=True), model).eval()


def main(steps: int = 150) -> None:
    torch.manual_seed(0)
    images, test_images, labels, test_labels = load_data()
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    plain = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    train_classifier(model := with_floor_pact(plain, 4, clip=3.0), images, labels, steps, 3e-3)
    session = ship(model, (images[:8],), (test_images[:64],), strict=True)
    accuracy = (session.run(test_images.numpy())[0].argmax(1) == test_labels.numpy()).mean()
    print(f"accuracy {accuracy:.1%} at 4 bits")


if __name__ == "__main__":
    main()
