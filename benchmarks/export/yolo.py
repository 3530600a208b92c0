"""A detector of YOLOv5n's layout and size (1.9 million weights), with random weights."""

import torch
from torch import Tensor, nn

from qonnx_models.detector import conv

CLASSES, ANCHORS, STRIDES = 80, 3, (8, 16, 32)


class Bottleneck(nn.Module):
    def __init__(self, width: int, residual: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(width, width), conv(width, width, 3))
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.residual else self.body(x)


class CrossStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        blocks = (Bottleneck(half, residual) for _ in range(depth))
        self.main = nn.Sequential(conv(inputs, half), *blocks)
        self.side, self.join = conv(inputs, half), conv(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.join(torch.cat([self.main(x), self.side(x)], 1))


class PyramidPooling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = conv(width, width // 2), conv(2 * width, width)
        self.pool = nn.MaxPool2d(5, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        scales = [self.enter(x)]
        for _ in range(3):
            scales.append(self.pool(scales[-1]))
        return self.leave(torch.cat(scales, 1))


class Head(nn.Module):
    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.conv, self.stride = nn.Conv2d(width, ANCHORS * (5 + CLASSES), 1), stride
        self.register_buffer("anchors", stride * (1 + 4 * torch.rand(1, ANCHORS, 1, 1, 2)))

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        y = self.conv(x).view(batch, ANCHORS, 5 + CLASSES, height, width)
        centre, size, scores = y.permute(0, 1, 3, 4, 2).sigmoid().split([2, 2, 1 + CLASSES], -1)
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centre = (2 * centre - 0.5 + torch.stack([columns, rows], -1)) * self.stride
        boxes = torch.cat([centre, (2 * size) ** 2 * self.anchors, scores], -1)
        return boxes.view(batch, ANCHORS * height * width, 5 + CLASSES)


def stage(inputs: int, outputs: int, depth: int) -> nn.Module:
    return nn.Sequential(conv(inputs, outputs, 3, 2), CrossStage(outputs, outputs, depth, True))


class Yolo(nn.Module):
    """Height and width have to be multiples of 32."""

    def __init__(self) -> None:
        super().__init__()
        stem = nn.Conv2d(3, 16, 6, 2, 2, bias=False), nn.BatchNorm2d(16), nn.SiLU(inplace=True)
        self.to_8 = nn.Sequential(*stem, stage(16, 32, 1), stage(32, 64, 2))
        self.to_16 = stage(64, 128, 3)
        self.to_32 = nn.Sequential(stage(128, 256, 1), PyramidPooling(256), conv(256, 128))
        self.up = nn.Upsample(scale_factor=2)
        self.up_16 = nn.Sequential(CrossStage(256, 128), conv(128, 64))
        self.up_8 = CrossStage(128, 64)
        self.down_8, self.down_16 = conv(64, 64, 3, 2), conv(128, 128, 3, 2)
        self.out_16, self.out_32 = CrossStage(128, 128), CrossStage(256, 256)
        self.heads = nn.ModuleList(Head(8 * stride, stride) for stride in STRIDES)

    def forward(self, images: Tensor) -> Tensor:
        x8 = self.to_8(images)
        x16 = self.to_16(x8)
        x32 = self.to_32(x16)
        x16 = self.up_16(torch.cat([self.up(x32), x16], 1))
        y8 = self.up_8(torch.cat([self.up(x16), x8], 1))
        y16 = self.out_16(torch.cat([self.down_8(y8), x16], 1))
        y32 = self.out_32(torch.cat([self.down_16(y16), x32], 1))
        return torch.cat([head(y) for head, y in zip(self.heads, (y8, y16, y32), strict=True)], 1)
