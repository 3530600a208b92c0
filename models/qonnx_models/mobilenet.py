"""A net of MobileNetV3 blocks with hard-sigmoid gates, on scikit-learn's digits.

python -m qonnx_models.mobilenet
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qonnx_models.digits import load_data
from qonnx_models.example import ship
from qonnx_models.training import train_classifier
from qonnx_torch import HardSigmoid, HardSwish, quantize


def conv(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """Expand, filter each channel, gate, and project (Howard et al., arXiv 1905.02244)."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 3 * inputs
        self.expand = nn.Sequential(conv(inputs, wide), HardSwish())
        self.depthwise = nn.Sequential(conv(wide, wide, 3, stride, wide), HardSwish())
        self.gate = nn.Sequential(
            nn.Conv2d(wide, inputs, 1), nn.ReLU(), nn.Conv2d(inputs, wide, 1), HardSigmoid()
        )
        self.project = conv(wide, outputs)
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.depthwise(self.expand(x))
        y = self.project(y * self.gate(F.adaptive_avg_pool2d(y, 1)))
        return y + x if self.has_shortcut else y


def mobilenet() -> nn.Module:
    blocks = Block(16, 16, 1), Block(16, 32, 2), Block(32, 32, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(conv(1, 16, 3), HardSwish(), *blocks, *head)


def main(steps: int = 150) -> None:
    torch.manual_seed(0)
    images, test_images, labels, test_labels = load_data()
    train_classifier(model := mobilenet(), images, labels, steps, rate=0.01)
    session = ship(quantize(model, images.split(128)), (images[:8],), (test_images[:64],))
    accuracy = (session.run(test_images.numpy())[0].argmax(1) == test_labels.numpy()).mean()
    plain = (model(test_images).argmax(1) == test_labels).double().mean()
    print(f"accuracy {accuracy:.1%}; float {plain:.1%}")


if __name__ == "__main__":
    main()
