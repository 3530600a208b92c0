"""Digits pasted on a canvas, and how well a detector finds them."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms, box_convert, box_iou

from qonnx_models.digits import load_data

CLASSES = 10
SIZE = 64

_digits = functools.cache(load_data)


def scenes(count: int, seed: int, unseen: bool = False) -> tuple[Tensor, Tensor]:
    """The images, and for each digit its image, its class, its centre and its size."""
    digits, labels = _digits()[unseen::2]
    random, objects, half = np.random.default_rng(seed), [], SIZE // 2
    images = torch.from_numpy(random.uniform(0, 0.15, (count, 1, SIZE, SIZE))).float()
    for index, image in enumerate(images):
        for quarter in random.choice(4, random.integers(1, 5), replace=False):
            chosen, side = random.integers(len(digits)), int(random.integers(12, 25))
            left, top = half * np.array(divmod(quarter, 2)) + random.integers(
                half - side + 1, size=2
            )
            digit = F.interpolate(digits[chosen][None], side, mode="bilinear")[0]
            image[:, top : top + side, left : left + side] += 0.85 * digit
            objects.append([index, labels[chosen], left + side / 2, top + side / 2, side, side])
    return images, torch.tensor(objects, dtype=torch.float32)


def mean_average_precision(predictions: Tensor, objects: Tensor) -> float:
    """In points, over the classes and over overlaps from 0.5 to 0.95."""
    found = []
    for index, cells in enumerate(predictions):
        scores, classes = (cells[:, 4:5] * cells[:, 5:]).max(1)
        boxes = box_convert(cells[:, :4], "cxcywh", "xyxy")
        kept = batched_nms(boxes, scores, classes, 0.5)[:20]
        own = (objects[:, 0] == index).nonzero()[:, 0]
        overlaps = box_iou(boxes[kept], box_convert(objects[own, 2:], "cxcywh", "xyxy"))
        overlap, best = (overlaps * (classes[kept, None] == objects[own, 1])).max(1)
        found.append(torch.stack([scores[kept], classes[kept], overlap, own[best]], 1))
    rows = torch.cat(found)
    rows = rows[rows[:, 0].argsort(descending=True, stable=True)]
    precisions = [
        _average_precision(
            rows[rows[:, 1] == kind].numpy(), int((objects[:, 1] == kind).sum()), least
        )
        for kind in range(CLASSES)
        for least in np.arange(0.5, 1, 0.05)
    ]
    return 100 * float(np.mean(precisions))


def _average_precision(rows: np.ndarray, count: int, least_overlap: float) -> float:
    """Each object counts for the surest box that overlaps it enough."""
    close = np.flatnonzero(rows[:, 2] >= least_overlap)
    hits = np.sort(close[np.unique(rows[close, 3], return_index=True)[1]])
    precision = np.arange(1, len(hits) + 1) / (hits + 1)
    return float(np.maximum.accumulate(precision[::-1]).sum() / max(count, 1))
