"""torchvision's detectors, whole: with their resizing, their NMS and their empty results."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, faster_rcnn, ssd, ssdlite
from torchvision.ops import MultiScaleRoIAlign

from helpers import calibrated, export, run_stock

pytestmark = pytest.mark.slow

SIZE = 64


class Backbone(nn.Module):
    """Two levels, with no bias: the brighter the image, the more boxes."""

    out_channels = 8

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, 8, 1, bias=False)
        self.second = nn.Conv2d(8, 8, 3, 2, 1, bias=False)

    def forward(self, x):
        x = self.first(x).relu()
        return {"0": x, "1": self.second(x).relu()}


PLAIN = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
RESIZED = {"min_size": SIZE, "max_size": SIZE, **PLAIN}


def anchors():
    return anchor_utils.AnchorGenerator(((12,), (24,)), ((1.0,),) * 2)


def lite():
    boxes = anchor_utils.DefaultBoxGenerator([[2], [2]])
    head = ssdlite.SSDLiteHead([8, 8], boxes.num_anchors_per_location(), 3, nn.BatchNorm2d)
    model = ssd.SSD(Backbone(), boxes, (SIZE, SIZE), 3, head=head, score_thresh=0.45, **PLAIN)
    return model, head


def retina():
    model = detection.RetinaNet(
        Backbone(), 2, anchor_generator=anchors(), score_thresh=0.505, **RESIZED
    )
    return model, model.head


def faster():
    model = detection.FasterRCNN(
        Backbone(),
        rpn_anchor_generator=anchors(),
        rpn_score_thresh=0.52,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=16),
        box_head=faster_rcnn.TwoMLPHead(32, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        **RESIZED,
    )
    return model, model.rpn.head


def image(share):
    """Black, but for this share of its rows."""
    x = 2 * torch.rand(1, 3, 48, 48)
    x[:, :, int(48 * share) :] = 0
    return x


@pytest.mark.parametrize(("build", "example"), [(lite, 0.5), (retina, 0), (faster, 0.5)])
def test_no_boxes_few_and_many(build, example):
    model, head = build()
    for layer in head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
            layer.bias = None
    model = calibrated(model, image(1))
    result = export(model, image(example), dynamic_shapes={})
    counts = []
    for x in map(image, (0, 0.1, 1)):
        with torch.no_grad():
            (expected,) = model(x)
        actual = dict(zip(expected, run_stock(result.model, x), strict=True))
        counts.append(len(expected["boxes"]))
        assert actual["boxes"].shape[1:] == (4,)
        # A code that rounds otherwise can move a score across the threshold.
        assert abs(len(actual["boxes"]) - counts[-1]) <= counts[-1] // 10
        distances = np.abs(expected["boxes"].numpy()[:, None] - actual["boxes"]).max(2, initial=0)
        is_same = (distances < 0.5) & (expected["labels"].numpy()[:, None] == actual["labels"])
        assert is_same.any(1).sum() >= 0.9 * counts[-1]
    assert counts[0] == 0 < counts[1] < counts[2]
