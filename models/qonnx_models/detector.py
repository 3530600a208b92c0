"""A detector in the style of YOLOv5, with a Focus stem, trained under autocast to find digits.

python -m qonnx_models.detector
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qonnx_models.example import ship
from qonnx_models.scenes import CLASSES, mean_average_precision, scenes
from qonnx_models.training import train
from qonnx_torch import quantize

STRIDE = 8
ANCHOR = 16.0


def conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True))


class Focus(nn.Module):
    """Halves the size by moving each 2x2 patch into the channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = conv(4 * inputs, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[..., i::2, j::2] for j in (0, 1) for i in (0, 1)], 1))


class CrossStage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.main, self.side, self.join = conv(width, half), conv(width, half), conv(width, width)
        self.bottleneck = nn.Sequential(conv(half, half), conv(half, half, 3))

    def forward(self, x: Tensor) -> Tensor:
        y = self.main(x)
        return self.join(torch.cat([y + self.bottleneck(y), self.side(x)], 1))


class Detector(nn.Module):
    """For each cell: the box's centre and size in pixels, its certainty, and each class's."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            Focus(1, 16), conv(16, 32, 3, 2), CrossStage(32), conv(32, 64, 3, 2), CrossStage(64)
        )
        self.coarse = nn.Sequential(conv(64, 32, 3, 2), nn.Upsample(scale_factor=2))
        self.neck = conv(96, 64, 3)
        self.head = nn.Conv2d(64, 5 + CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        x = self.backbone(images)
        logits = self.head(self.neck(torch.cat([x, self.coarse(x)], 1))).permute(0, 2, 3, 1)
        return logits if self.training else decode(logits).flatten(1, 2)


def decode(logits: Tensor) -> Tensor:
    rows, columns = (torch.arange(size) for size in logits.shape[1:3])
    cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    centre, size, scores = logits.sigmoid().split([2, 2, 1 + CLASSES], -1)
    return torch.cat([(2 * centre - 0.5 + cells) * STRIDE, (2 * size) ** 2 * ANCHOR, scores], -1)


def detection_loss(logits: Tensor, objects: Tensor) -> Tensor:
    """The cell that holds an object's centre answers for it."""
    logits, boxes = logits.float(), objects[:, 2:]
    column, row = (boxes[:, :2] // STRIDE).long().unbind(1)
    cell = objects[:, 0].long(), row, column
    present = torch.zeros(logits.shape[:3]).index_put(cell, torch.ones(()))
    classes = F.one_hot(objects[:, 1].long(), CLASSES).float()
    return (
        F.l1_loss(decode(logits)[cell][:, :4], boxes) / STRIDE
        + 10 * F.binary_cross_entropy_with_logits(logits[..., 4], present)
        + 5 * F.binary_cross_entropy_with_logits(logits[cell][:, 5:], classes)
    )


def trained(steps: int) -> nn.Module:
    torch.manual_seed(0)
    model, seeds = Detector(), iter(range(steps))

    def loss() -> Tensor:
        images, objects = scenes(16, next(seeds))
        return detection_loss(model(images), objects)

    train(model, loss, steps, rate=0.01, autocast=True)
    return model


def calibration_batches() -> tuple[Tensor, ...]:
    return scenes(128, seed=10**6)[0].split(16)


def main(steps: int = 400) -> None:
    model, (images, objects) = trained(steps), scenes(300, seed=0, unseen=True)
    session = ship(quantize(model, calibration_batches()), (images[:2],), (images[2:10],))
    results = torch.from_numpy(session.run(images.numpy())[0]), model(images).detach()
    scores = (mean_average_precision(result, objects) for result in results)
    print("mAP on unseen digits {:.1f}; float {:.1f}".format(*scores))


if __name__ == "__main__":
    main()
