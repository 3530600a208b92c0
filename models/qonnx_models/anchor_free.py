"""A detector in the style of YOLOv8. A fixed convolution decodes its boxes from distributions.

Boxes in pixels and scores below 1 share one output, and most scores are near 0.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qonnx_models.detector import STRIDE, CrossStage, conv
from qonnx_models.scenes import CLASSES, SIZE, mean_average_precision, scenes
from qonnx_models.training import train

# Each side of a box lies up to this many half cells from the centre of its cell.
BINS = 8


class AnchorFreeDetector(nn.Module):
    """Gives [images, 4 + classes, cells]: each box's centre and size, and each class's score."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            conv(1, 16, 3, 2),
            conv(16, 32, 3, 2),
            CrossStage(32),
            conv(32, 64, 3, 2),
            CrossStage(64),
        )
        self.boxes = nn.Sequential(conv(64, 32, 3), nn.Conv2d(32, 4 * BINS, 1))
        self.classes = nn.Sequential(conv(64, 48, 3), last := nn.Conv2d(48, CLASSES, 1))
        assert last.bias is not None
        nn.init.constant_(last.bias, -5)
        self.expectation = nn.Conv2d(BINS, 1, 1, bias=False).requires_grad_(False)
        self.expectation.weight.copy_(torch.arange(BINS).view(1, BINS, 1, 1) * STRIDE / 2)
        middles = (torch.arange(SIZE // STRIDE) + 0.5) * STRIDE
        self.centres = nn.Buffer(
            torch.stack(torch.meshgrid(middles, middles, indexing="xy")).flatten(1)
        )

    def forward(self, images: Tensor) -> Tensor:
        x = self.backbone(images)
        joined = torch.cat([self.boxes(x), self.classes(x)], 1).flatten(2)
        bins, logits = joined.split([4 * BINS, CLASSES], 1)
        sides = self.expectation(bins.unflatten(1, (4, BINS)).transpose(1, 2).softmax(1))
        before, after = sides.squeeze(1).chunk(2, 1)
        boxes = [self.centres + (after - before) / 2, before + after]
        return torch.cat([*boxes, logits if self.training else logits.sigmoid()], 1)


def trained(steps: int = 400) -> nn.Module:
    """The cell that holds an object's centre answers for it."""
    torch.manual_seed(0)
    model, seeds = AnchorFreeDetector(), iter(range(steps))

    def loss() -> Tensor:
        images, objects = scenes(16, next(seeds))
        found, (column, row) = model(images).mT, (objects[:, 2:4] // STRIDE).long().T
        cell = objects[:, 0].long(), row * (SIZE // STRIDE) + column
        present = torch.zeros_like(found[..., 4:]).index_put(
            (*cell, objects[:, 1].long()), torch.ones(())
        )
        of_scores = F.binary_cross_entropy_with_logits(found[..., 4:], present, reduction="sum")
        return F.l1_loss(found[cell][:, :4], objects[:, 2:]) / 2 + of_scores / len(objects)

    train(model, loss, steps, rate=0.01)
    return model


def precision(found: Tensor, objects: Tensor) -> float:
    """The mAP in points, of the model's output."""
    boxes, scores = found.mT.split([4, CLASSES], 2)
    return mean_average_precision(
        torch.cat([boxes, torch.ones_like(boxes[..., :1]), scores], 2), objects
    )
